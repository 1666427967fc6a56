"""Write the tables of settings in docs/reference.md from their declarations."""

from pathlib import Path

from steadyrun.base.settings import declarations
from steadyrun.cli import flags
from steadyrun.config import Config
from steadyrun.control.changes import LIVE
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.readers.settings import Reading
from steadyrun.recipes.job import Common
from steadyrun.recipes.launch import api, choices
from steadyrun.recipes.launch.registry import RECIPES

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MARK = "<!-- scripts/reference.py writes the rest. -->\n"


def sections():
    yield "Training", [Config]
    yield "Data and start", [Common]
    yield "Launch", [choices.Launch]
    yield "Reading files, in every recipe (ctr has no text column)", [Reading]
    for name, recipe in RECIPES.items():
        yield f"train {name}", [recipe.settings["train"]]
    yield "generate", [Sampling, Engine]
    yield "eval and predict", [flags.Machine]
    yield "export", [api.Export]
    for command in ("eval", "predict", "export"):
        for name, recipe in RECIPES.items():
            found = recipe.settings.get(command)
            if found and declarations(found):
                yield f"{command}, {name}", [found]


def row(declared, live):
    value = flags.how(declared).get("metavar", "")
    default = "" if declared.default in (None, (), "") else f"`{declared.default}`"
    cells = [f"`{declared.flag} {value}".strip() + "`", default, declared.help]
    cells += ["live" * (declared.name in LIVE)] * live
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page():
    lines, reading = [], declarations(Reading)
    for title, groups in sections():
        live = groups == [Config]
        lines += ["", f"### {title}", "", "| flag | default | meaning |" + " `set` |" * live]
        lines.append("| --- " * (3 + live) + "|")
        for group in groups:
            own = [
                d
                for d in declarations(group).values()
                if group is Reading or reading.get(d.name) != d
            ]
            lines += [row(declared, live) for declared in own]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

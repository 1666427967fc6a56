"""A training start's settings: from its flag, else the TOML file, else the run, else a default."""

import argparse
import glob
import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from steadyrun.base import console, settings
from steadyrun.base.files import expanded
from steadyrun.base.intervals import Interval, seconds
from steadyrun.base.settings import Settings, setting
from steadyrun.cli import flags
from steadyrun.config import Config, interval
from steadyrun.control.changes import overlaid
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, unknown
from steadyrun.recipes.job import Common
from steadyrun.restore import recovery
from steadyrun.store.folder import Folder, read_toml

RECIPES = {
    "lm": "a language model, on text",
    "classify": "a text classifier",
    "qa": "extractive question answering",
    "ctr": "click prediction",
}

# The recipes choose these, so Config's own defaults would mislead.
_RECIPES_CHOOSE = ("schedule", "warmup", "log_every", "anchor_every", "precision", "save_every")
_NEVER_RECORDED = ("notify", "debug")
_CREDENTIALS = re.compile(r"://([^/]*@|.*\?)")


@dataclass(frozen=True, kw_only=True)
class Launch(Settings):
    """What surrounds the trainer."""

    mirror: str | None = setting(None, "copy the run to this folder or bucket", metavar="URL")
    notify: tuple[str, ...] = setting(
        (), "send notices here; also $STEADYRUN_NOTIFY. Never recorded", metavar="URL"
    )
    notify_threshold: float | None = setting(None, "tell of a new best only beyond this score")
    profile_every: Interval = interval("never", "how often to write a trace")
    graph: bool = setting(False, "write the model's graph to TensorBoard")
    nproc: int = setting(1, "train in this many processes on this machine", least=1)
    restarts: int = setting(0, "start a dead trainer again, this many times", least=0)
    hang_timeout: float | str | None = setting(
        None,
        "treat a trainer as dead after this long without progress",
        check=seconds,
        metavar="TIME",
    )

    @property
    def supervised(self) -> bool:
        return self.nproc > 1 or self.restarts > 0 or self.hang_timeout is not None


def recipe_module(recipe: str, part: str) -> ModuleType:
    if recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)
    return importlib.import_module(f"steadyrun.recipes.{recipe}.{part}")


def groups(recipe: str) -> dict[str, type]:
    return {
        recipe: recipe_module(recipe, "settings").Train,
        "data and start": Common,
        "training": Config,
        "launch": Launch,
    }


def add_flags(parser: argparse.ArgumentParser, recipe: str) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="settings, named as the flags")
    for title, group in groups(recipe).items():
        flags.add_settings(parser, group, title, silent_defaults=_RECIPES_CHOOSE)


def has_begun(folder: Folder) -> bool:
    """Whether the next start will go on from a checkpoint, rather than from a model as built."""
    if not folder.holds_run or not any(folder.checkpoints.glob("step-*.json")):
        return False
    return not recovery.failed_before_first_step(Journal(folder))


def recorded(folder: Folder) -> dict[str, Any]:
    """The settings of the last start."""
    try:
        return read_toml(folder.settings)
    except BadInput as error:
        console.warn(f"{error} Going on with the flags and the defaults.")
        return {}


def recipe_of(run: str) -> str:
    """For the commands that take a run's word for what it trains."""
    folder = Folder.existing(run)
    if (recipe := read_toml(folder.settings).get("recipe")) is None:
        raise BadInput(
            f"{folder} was made by a script, which alone has its model. Run that script."
        )
    return str(recipe)


def merge(args: argparse.Namespace, recipe: str, before: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that someone has chosen, checked; "data" among them."""
    if before.get("recipe", recipe) != recipe:
        raise BadInput(
            f"That run trains {before['recipe']}, not {recipe}. Name another folder for a new run."
        )
    declared = _declared(recipe)
    recorded = settings.parse(declared, {k: v for k, v in before.items() if k in declared})
    chosen = overlaid(recorded, given(args, recipe))
    for name in chosen.keys() & {"val", "unlabelled"}:
        chosen[name] = tuple(map(_absolute, chosen[name]))
    for name in ("init_from", "mirror"):
        if chosen.get(name) and "://" not in chosen[name]:
            chosen[name] = str(expanded(chosen[name]).absolute())
    data = getattr(args, "data", None) or before.get("data", ())
    paths = data if isinstance(data, list | tuple) else [data]  # settings.toml may be edited
    return {**chosen, "data": tuple(_absolute(str(path)) for path in paths)}


def given(args: argparse.Namespace, recipe: str) -> dict[str, Any]:
    """What this command line says, by its flags and its TOML file."""
    declared = _declared(recipe)
    from_flags = {name: raw for name, raw in vars(args).items() if name in declared}
    return overlaid(*(settings.parse(declared, x) for x in (_from_file(args.config), from_flags)))


def recordable(values: Mapping[str, Any]) -> dict[str, Any]:
    """For settings.toml: it has no null, and must hold no secret."""
    kept = {k: "none" if v is None else v for k, v in values.items() if k not in _NEVER_RECORDED}
    if _CREDENTIALS.search(kept.get("mirror", "")):
        del kept["mirror"]
    return kept


def _declared(recipe: str) -> dict[str, settings.Declaration]:
    return {k: v for g in groups(recipe).values() for k, v in settings.declarations(g).items()}


def _from_file(path: str | None) -> dict[str, Any]:
    values = read_toml(Path(path)) if path else {}
    # So that another run's settings.toml will do.
    return {name: value for name, value in values.items() if name not in ("recipe", "data")}


def _absolute(item: str) -> str:
    """So that `resume` works from any folder."""
    from steadyrun.readers import named

    name, spelled = named(item)
    path = expanded(spelled)
    is_pattern = glob.has_magic(spelled) and not path.exists()
    whole = Path(glob.escape(str(Path.cwd())) if is_pattern else Path.cwd()) / path
    return f"{name}={whole}" if name else str(whole)

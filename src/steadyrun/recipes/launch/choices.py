"""The settings of a start: what is given now, else what the run recorded, else a default."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import steadyrun as sr
from steadyrun.base import console, launcher, processor, settings
from steadyrun.base.files import expanded
from steadyrun.base.intervals import Interval, seconds
from steadyrun.base.settings import Settings, setting
from steadyrun.base.toml import read_config
from steadyrun.config import Config, interval
from steadyrun.control import lock
from steadyrun.control.changes import UNRECORDED, overlaid
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, Damaged
from steadyrun.hooks.mirror.address import holds_secret
from steadyrun.hooks.mirror.record import mirror_of
from steadyrun.recipes.job import Common
from steadyrun.recipes.recipe import Recipe
from steadyrun.restore import recovery
from steadyrun.store.folder import Folder, read_settings


@dataclass(frozen=True, kw_only=True)
class Launch(Settings):
    """What surrounds the trainer."""

    mirror: str | None = setting(None, "copy the run to this folder or bucket", metavar="URL")
    notify: tuple[str, ...] = setting(
        (), "send notices here; also $STEADYRUN_NOTIFY. Never recorded", metavar="URL"
    )
    notify_threshold: float | None = setting(None, "tell of a new best only beyond this score")
    track: Literal["wandb", "mlflow"] | None = setting(None, "send the curves to this tracker")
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


@dataclass(frozen=True)
class Choices:
    """`values` has only what someone chose. The typed groups add the declared defaults."""

    recipe: Recipe
    data: tuple[str, ...]
    values: Mapping[str, Any]

    @property
    def config(self) -> Config:
        return settings.pick(Config, self.values)

    @property
    def common(self) -> Common:
        return settings.pick(Common, self.values)

    @property
    def launch(self) -> Launch:
        return settings.pick(Launch, self.values)

    @property
    def own(self) -> Settings:
        return settings.pick(self.recipe.settings["train"], self.values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Choices":
        """Fill what is still open. A default of None fills nothing."""
        values = overlaid({k: v for k, v in defaults.items() if v is not None}, self.values)
        if values.get("steps") == "forever" and "schedule" not in self.values:
            values["schedule"] = "constant"
        return replace(self, values=values)

    def without(self, *names: str) -> "Choices":
        return replace(self, values={k: v for k, v in self.values.items() if k not in names})

    def recordable(self) -> dict[str, Any]:
        """For settings.toml: it has no null, and must hold no secret."""
        kept = self.without("notify", *UNRECORDED).values
        record = {name: "none" if value is None else value for name, value in kept.items()}
        if holds_secret(record.get("mirror", "")):
            del record["mirror"]
        return {"recipe": self.recipe.name, **record, "data": self.data}


def groups(recipe: Recipe) -> dict[str, type]:
    """The settings of `train`, under their titles."""
    own = recipe.settings["train"]
    return {recipe.name: own, "data and start": Common, "training": Config, "launch": Launch}


def declared(recipe: Recipe) -> dict[str, settings.Declaration]:
    return {k: v for g in groups(recipe).values() for k, v in settings.declarations(g).items()}


def with_file(recipe: Recipe, flags: Mapping[str, Any], file: str | None) -> dict[str, Any]:
    """The checked values of `flags`, over those in the TOML `file`."""
    known, in_file = declared(recipe), read_config(file) if file else {}
    # Without these two, another run's settings.toml will do.
    in_file = {name: raw for name, raw in in_file.items() if name not in ("recipe", "data")}
    return overlaid(settings.parse(known, in_file), settings.parse(known, flags))


def resolve(
    recipe: Recipe,
    folder: Folder,
    data: Sequence[str] | None,
    given: Mapping[str, Any],
    *,
    dry_run: bool = False,
) -> Choices:
    """The settings of the next start in `folder`, with all checked that can be before long work.

    `given` has flags' names with underscores, and values as text or typed. With None for `data`
    the run goes on with the data that it recorded.
    """
    given = settings.parse(declared(recipe), given)
    folder.check_usable()
    if launcher.place().rank == 0 and not dry_run and lock.is_held(folder):
        raise lock.in_use(folder)
    mirror = given["mirror"] if "mirror" in given else mirror_of(folder)
    if mirror and not dry_run:  # first, as it may have the settings, or mend the journal
        sr.Mirror(mirror).fetch(folder.path)
    choices = merge(recipe, _binding(folder, data, given), given, data)
    for group in groups(recipe).values():
        settings.pick(group, choices.values)
    if not choices.data:
        raise BadInput(f"{folder} records no data. Run its `steadyrun train` command again.")
    if choices.config.debug != "never" and choices.launch.supervised:
        raise BadInput(
            "--debug needs the terminal. Leave out --nproc, --restarts and --hang-timeout."
        )
    return choices


def merge(
    recipe: Recipe,
    before: Mapping[str, Any],
    given: Mapping[str, Any],
    data: Sequence[str] | None = None,
) -> Choices:
    """The checked values `given`, over those that a run recorded `before`."""
    if before.get("recipe", recipe.name) != recipe.name:
        raise BadInput(
            f"That run trains {before['recipe']}, not {recipe.name}. "
            "Name another folder for a new run."
        )
    known = declared(recipe)
    values = overlaid(settings.parse(known, {k: before[k] for k in before if k in known}), given)
    for name in values.keys() & {"val", *recipe.paths}:
        values[name] = tuple(map(_absolute, values[name]))
    for name in ("init_from", "mirror"):
        if values.get(name) and "://" not in values[name]:
            values[name] = str(expanded(values[name]).absolute())
    tokenizer = values.get("tokenizer")
    if tokenizer and tokenizer != "char" and expanded(tokenizer).exists():  # else it is a name
        values["tokenizer"] = str(expanded(tokenizer).absolute())
    listed = data or before.get("data", ())
    paths = listed if isinstance(listed, list | tuple) else [listed]  # settings.toml may be edited
    return Choices(recipe, tuple(_absolute(str(path)) for path in paths), values)


def recorded(folder: Folder) -> dict[str, Any]:
    """The settings of the last start."""
    try:
        return read_settings(folder.name)
    except (BadInput, Damaged) as error:
        console.warn(f"{error} Going on with the flags and the defaults.")
        return {}


def _binding(
    folder: Folder, data: Sequence[str] | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The recorded settings, unless their start failed and a new `train` may be mending it."""
    before = recorded(folder) if data is None or recovery.has_begun(folder) else {}
    if before and (start := Journal(folder).last("start")):
        nproc = given.get("nproc", before.get("nproc", 1))
        processes = launcher.place().size if launcher.is_launched() else nproc
        is_ordered = given.get("parallel", before.get("parallel")) == "ordered"
        if start["environment"]["processes"] != processes and not is_ordered:
            before.pop("threads", None)  # the cores are shared out anew
        has_lost_bf16 = start["environment"].get("fast bf16") and not processor.has_fast_bf16()
        if has_lost_bf16 and before.get("precision") == "bf16":
            del before["precision"]  # it would crawl here, and the rounding differs anyway
    return before


def _absolute(item: str) -> str:
    """So that `resume` works from any folder."""
    from steadyrun.readers import named

    name, spelled = named(item)
    if spelled.startswith("hf://"):
        return item
    path = expanded(spelled)
    is_pattern = glob.has_magic(spelled) and not path.exists()
    whole = Path(glob.escape(str(Path.cwd())) if is_pattern else Path.cwd()) / path
    return f"{name}={whole}" if name else str(whole)

"""What a start of `Run` records beyond the session's identity, and what it says on comparing."""

import contextlib
import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadyrun.base import console, files
from steadyrun.control.journal import Entry, Journal
from steadyrun.data.source import Source
from steadyrun.errors import BadInput
from steadyrun.run.setup import Setup
from steadyrun.session.identity import About
from steadyrun.step.evaluator import Evaluator
from steadyrun.step.state import TrainState
from steadyrun.store.folder import Folder

# These names are part of the format.
_FILES = "data files"
_SUBSETS = "choice of scored examples"

_MOST_FILES = 200  # that are recorded one by one, for each path that was given
_MOST_NAMED = 5

Stamps = dict[str, list[Any]]  # by path: its size, and when it was changed


def further_identity(
    sources: Mapping[str, Source], evaluators: Sequence[Evaluator]
) -> dict[str, Any]:
    """Under names of their own, so that they are not held against a run that lacks them."""
    found: dict[str, Any] = {}
    for name, source in sources.items():
        found[f"data of {name}, in full,"] = source.contents()
    for evaluator in evaluators:
        found[f"data of the set {evaluator.name}, in full,"] = evaluator.contents()
    return {name: value for name, value in found.items() if value is not None}


def optimizers_of_tasks(setup: Setup, names: Collection[str]) -> dict[str, list[str]]:
    tasks = setup.tasks.items() if len(names) > 1 else ()
    return {f"list of optimizers of {k}": sorted(set(t.optimizers or names)) for k, t in tasks}


def unchecked(stamps: Stamps, *, legacy: bool) -> dict[str, Any]:
    """Recorded with the identity, after that has been checked."""
    return {_FILES: stamps, _SUBSETS: "by name" if legacy else "fixed"}


def is_legacy(start: Entry | None) -> bool:
    """Whether version 0.1.0 began the run. It chose `Eval(examples=)` by the set's name."""
    return start is not None and start["identity"].get(_SUBSETS) != "fixed"


def data_files(about: About) -> Stamps:
    """Of the paths that a recipe was given. They only help to word a refusal."""
    stamps: Stamps = {}
    for name in ("data", "val"):
        given = about.settings.get(name)
        for item in given if isinstance(given, list | tuple) else ():
            if isinstance(item, str):
                stamps |= _stamps(item if item.startswith(os.sep) else item.partition("=")[2])
    return stamps


@contextlib.contextmanager
def naming_changed_files(previous: Entry | None, now: Stamps) -> Iterator[None]:
    try:
        yield
    except BadInput as refusal:
        if not (previous and now):
            raise
        was = previous["identity"].get(_FILES)
        is_about_data = "the data of" in str(refusal)
        if not was and not is_about_data:
            raise
        if not was:
            named = console.listed(list(now), _MOST_NAMED)
            raise BadInput(f"{refusal} Its data is read from {named}.") from None
        paths = sorted({*was, *now})
        # A copy has a new date, so the date counts only where no size has changed.
        changed = [p for p in paths if was.get(p, [None])[0] != now.get(p, [None])[0]]
        if not changed and is_about_data:
            changed = [path for path in paths if was[path] != now[path]]
        if not changed:
            raise
        named = console.listed(changed, _MOST_NAMED)
        raise BadInput(f"{refusal} Changed since the last start: {named}.") from None


def warn_of_unused_seed(setup: Setup) -> None:
    """A seed that torch chose by itself is far larger than those that people choose."""
    is_recipe = "recipe" in setup.about.identity  # which has made its model from its own seed
    if setup.config.seed == 0 and 0 < setup.torch_seed < 2**32 and not is_recipe:
        console.warn(
            f"torch.manual_seed({setup.torch_seed}) does not reach the order of the data, dropout "
            f"or augmentation, which follow Config's seed, 0. Give Config(seed={setup.torch_seed})."
        )


def tell_nothing_was_trained(state: TrainState, journal: Journal, folder: Folder) -> None:
    start = journal.entries.index(journal.last("start") or {})
    before = journal.entries[start - 1] if start else {}
    changed = list(before["values"]) if before.get("origin") == "flag" else []
    more = "more patience" if state.best.out_of_patience(state.config) else "more steps or epochs"
    message = (
        f"Nothing was trained: {folder} had already finished at step {state.step}. "
        f"To train on, give it {more}; to begin again, name another folder."
    )
    if changed:
        console.warn(f"{message} The new {', '.join(changed)} applies only to further steps.")
    else:
        console.say(message)


def _stamps(spelled: str) -> Stamps:
    matches = [spelled] if os.path.lexists(spelled) else glob.glob(spelled, recursive=True)  # noqa: PTH207
    stamps: Stamps = {}
    for match in map(Path, matches):
        for path in sorted(match.rglob("*")) if match.is_dir() else [match]:
            with contextlib.suppress(OSError):
                if path.is_file():
                    stamps[console.printable(str(path))] = [(s := path.stat()).st_size, s.st_mtime]
    if len(stamps) <= _MOST_FILES:
        return stamps
    size = sum(size for size, _ in stamps.values())
    return {console.printable(spelled): [size, files.checksum(ascii(stamps).encode())[:12]]}

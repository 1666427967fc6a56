"""The sets to score: those that `--val` names, or the validation split of the data."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from steadyrun import readers
from steadyrun.base import console
from steadyrun.readers.paths import validation_files
from steadyrun.readers.splits import split_of
from steadyrun.recipes.job import Request


def with_splits(request: Request) -> Request:
    """`request` with the files to score, where a folder has splits."""
    common, val = request.common, scored(request.common.val)
    if not val and not common.val_fraction:
        val = _expanded(request.data, validation_files)
    with console.quiet(True):
        files = readers.find_files(path for _, path in map(readers.named, request.data))
    splits = {split_of(file.name): file for file in files}
    if "train" in splits and (held := splits.get("test") or splits.get("validation")):
        console.warn(
            f"{held} is trained on, though its name says that it is held out. If it is, "
            "name only the training files, and give it as --val."
        )
    return replace(request, common=replace(common, val=val))


def scored(items: Iterable[str]) -> tuple[str, ...]:
    """`[NAME=]PATH` items, with each folder that has splits replaced by the split to score."""
    return _expanded(items, readers.scored_files)


def _expanded(items: Iterable[str], files_of: Callable[[str], list[str]]) -> tuple[str, ...]:
    return tuple(
        f"{name}={file}" if name else file
        for name, path in map(readers.named, items)
        for file in files_of(path)
    )


def val_sets(request: Request) -> dict[str, list[str]]:
    """The paths of each set. Those that were given no name make up "val"."""
    sets: dict[str, list[str]] = {}
    for name, path in map(readers.named, request.common.val):
        sets.setdefault(name or "val", []).append(path)
    return sets


def best(sets: Collection[str], goal: str) -> str | None:
    """The default of --best: `goal`, such as "f1:max", on the set "val", else on the first."""
    return f"{'val' if 'val' in sets else next(iter(sets))}/{goal}" if sets else None

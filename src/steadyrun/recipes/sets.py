"""The sets that `--val` names."""

from steadyrun.recipes import reading
from steadyrun.recipes.job import Request


def val_sets(request: Request) -> dict[str, list[str]]:
    """The paths of each set. Those that were given no name make up "val"."""
    sets: dict[str, list[str]] = {}
    for name, path in map(reading.named, request.common.val):
        sets.setdefault(name or "val", []).append(path)
    return sets

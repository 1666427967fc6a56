"""The sets that `--val` names."""

from collections.abc import Collection

from steadyrun import readers
from steadyrun.recipes.job import Request


def val_sets(request: Request) -> dict[str, list[str]]:
    """The paths of each set. Those that were given no name make up "val"."""
    sets: dict[str, list[str]] = {}
    for name, path in map(readers.named, request.common.val):
        sets.setdefault(name or "val", []).append(path)
    return sets


def best(sets: Collection[str], goal: str) -> str | None:
    """The default of --best: `goal`, such as "f1:max", on the set "val", else on the first."""
    return f"{'val' if 'val' in sets else next(iter(sets))}/{goal}" if sets else None

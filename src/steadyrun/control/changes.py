"""Which settings can change in the middle of a run."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from steadyrun.base import settings
from steadyrun.config import Config
from steadyrun.errors import BadInput, unknown

SHARE = "share."  # followed by a task's name

# These say where and how one start runs. They come from that start, and are not journaled.
MACHINE = (
    "max_time",
    "loader_workers",
    "device",
    "compile",
    "deterministic",
    "threads",
    "parallel",
    "debug",
    "quiet",
)
UNRECORDED = ("debug", "quiet")  # the next start does not inherit them
LIVE = tuple(name for name in settings.declarations(Config) if name not in (*MACHINE, "seed"))
LENGTH = frozenset({"steps", "epochs"})  # two spellings of one setting
_NEVER_NONE = (*LENGTH, "lr", "weight_decay", "batch_size", "eval_every")


def untouched(older: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `older` settings that `newer` does not give."""
    given = newer.keys() | (LENGTH if LENGTH & newer.keys() else set())
    return {name: value for name, value in older.items() if name not in given}


def overlaid(older: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    return {**untouched(older, newer), **newer}


def parse(values: Mapping[str, Any], variables: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The checked values of a `set`. `variables` has the present values of a Loop's."""
    variables = variables or {}
    if not values:
        raise BadInput(f"Expected NAME=VALUE after set. The names are: {', '.join(LIVE)}.")
    declared, parsed = settings.declarations(Config), {}
    for spelled, raw in values.items():
        name = spelled.replace("-", "_")
        if spelled in variables:
            parsed[spelled] = _like(variables[spelled], spelled, raw)
        elif spelled.startswith(SHARE):
            parsed[spelled] = replace(declared["min_lr"], name=spelled).parse(raw)
        elif name not in LIVE:
            raise unknown("live setting", spelled, [*LIVE, SHARE + "TASK", *variables])
        elif (value := declared[name].parse(raw)) is None and name in _NEVER_NONE:
            raise BadInput(f"Bad {name} {raw!r}: expected a value.")
        elif value == "auto":
            raise BadInput(f"Only a start can choose {name} by itself. Give a value.")
        elif callable(value):
            raise BadInput(f"A function cannot be journaled. Give {name} by name.")
        else:
            parsed[name] = value
    return parsed


def _like(present: object, name: str, raw: object) -> Any:
    """A variable keeps its type, so that a slip cannot crash the script at every resume."""
    kinds = {bool: bool, numbers.Integral: int, numbers.Real: float, str: str}
    kind = next((kinds[k] for k in kinds if isinstance(present, k)), int | float | str | None)
    try:
        return settings.convert(raw, kind)
    except ValueError as error:
        raise BadInput(f"Bad {name} {raw!r}: {error}, as it is {present!r} now.") from None

"""Declare a setting once: its flag, TOML key, help text and validation all come from the field.

A group of settings is a frozen dataclass whose fields are made by `setting`. Its annotations may
be `bool`, `int`, `float`, `str`, a `Literal`, a `Callable`, `tuple[str, ...]` (a repeatable flag),
`None`, or a union of those.
"""

import contextlib
import dataclasses
import functools
import math
import numbers
import operator
import os
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, TypeVar

from steadyrun.base import other_names
from steadyrun.errors import BadInput

T = TypeVar("T")

_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_LARGEST = 2**63 - 1  # what TOML and torch can hold


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    check: Callable[[Any], object] | None = None,
    metavar: str | None = None,
) -> T:
    """A dataclass field. The bounds apply to numbers; `check` raises `ValueError` for the rest."""
    limits = zip(_BOUNDS, (least, above, most, below), strict=True)
    bounds = {words: bound for words, bound in limits if bound is not None}
    metadata = {"help": help, "bounds": bounds, "check": check, "metavar": metavar}
    return dataclasses.field(default=default, metadata=metadata)


class Settings:
    """Base of a group of settings: values are converted and checked as it is made."""

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            object.__setattr__(self, name, declared.parse(getattr(self, name)))


@dataclasses.dataclass(frozen=True)
class Declaration:
    name: str
    type: Any
    default: Any
    help: str
    bounds: Mapping[str, float]
    check: Callable[[Any], object] | None
    metavar: str | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parse(self, raw: object) -> Any:
        """The value of this setting from a flag's text, TOML, JSON or Python."""
        try:
            value = None if self._clears(raw) else convert(raw, self.type)
            for words, bound in self.bounds.items():
                if isinstance(value, int | float) and not _BOUNDS[words](value, bound):
                    raise ValueError(f"expected a number {words} {bound:g}")
            if self.check and value is not None:
                self.check(value)
        except ValueError as error:
            raise BadInput(f"Bad {self.name} ({self.flag}) {raw!r}: {error}.") from None
        return value

    def _clears(self, raw: object) -> bool:
        """The word "none" unsets a place or a time. As free text it may be a column's name."""
        clearable = self.default is None and self.metavar in ("URL", "SOURCE", "TIME")
        return clearable and isinstance(raw, str) and raw == "none"


def declarations(group: type) -> dict[str, Declaration]:
    return _declarations(group)


@functools.cache
def _declarations(group: type) -> dict[str, Declaration]:
    hints = typing.get_type_hints(group)
    return {
        field.name: Declaration(field.name, hints[field.name], field.default, **field.metadata)
        for field in dataclasses.fields(group)
    }


def parse(declared: Mapping[str, Declaration], values: Mapping[str, object]) -> dict[str, Any]:
    """`values`, converted and checked. Names may be spelled with dashes."""
    parsed = {}
    for spelled, raw in values.items():
        name = spelled.replace("-", "_")
        if name not in declared:
            hint = other_names.hint(name, declared)
            hint = hint or f"Choose from: {', '.join(sorted(declared))}."
            raise BadInput(f"Unknown setting {spelled!r}. {hint}")
        parsed[name] = declared[name].parse(raw)
    return parsed


def pick(group: type[T], values: Mapping[str, Any]) -> T:
    """Make `group` from those of `values` that belong to it."""
    return group(**{name: values[name] for name in declarations(group) if name in values})


def options(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def convert(raw: object, annotation: Any) -> Any:
    """`raw` as the first member of `annotation` that can hold it."""
    for option in options(annotation):
        with contextlib.suppress(ValueError, OverflowError):
            return _convert(raw, option)
    wanted = " or ".join(filter(None, map(_describe, options(annotation))))
    raise ValueError(f"expected {wanted or annotation}")


def _convert(raw: Any, option: Any) -> Any:
    origin = typing.get_origin(option)
    is_number = isinstance(raw, numbers.Real | str) and not isinstance(raw, bool)
    if option is type(None) and raw in (None, "none"):
        return None
    if option is bool and str(raw).lower() in _WORDS:
        return _WORDS[str(raw).lower()]
    if option is int and is_number:
        exact = isinstance(raw, numbers.Integral) or str(raw).isdecimal()
        whole = int(raw if exact else float(raw))
        if (exact or float(raw).is_integer()) and abs(whole) <= _LARGEST:
            return whole
    if option is float and is_number and math.isfinite(float(raw)):
        return float(raw)
    if option is str and isinstance(raw, str | os.PathLike):
        return os.fspath(raw)
    if origin is Literal and raw in typing.get_args(option):
        return raw
    if origin is Callable and callable(raw):
        return raw
    if origin is tuple:
        items = raw if isinstance(raw, list | tuple) else [raw]
        return tuple(_convert(item, typing.get_args(option)[0]) for item in items)
    if isinstance(raw, str) and isinstance(option, type) and issubclass(option, PurePath | Enum):
        return option(raw)
    raise ValueError


def _describe(option: Any) -> str:
    if typing.get_origin(option) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(option)))
    return "a list of text" if typing.get_origin(option) is tuple else _NOUNS.get(option, "")

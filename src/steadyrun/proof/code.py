"""What a user's functions and classes read, as far as their code tells."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from steadyrun.proof import liveness

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")


def is_users(thing: type | FunctionType) -> bool:
    """Whether it is written in the user's own files, and not in an installed package."""
    if isinstance(thing, FunctionType):
        file = thing.__code__.co_filename
    elif thing.__module__.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy"):
        return False
    else:
        file = getattr(sys.modules.get(thing.__module__), "__file__", None) or ""
    return not (file.startswith(_LIBRARIES) or "-packages/" in file)


def outer_values(function: FunctionType) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that it mentions, and its defaults."""
    code, known = function.__code__, function.__globals__
    values = {name: known[name] for name in _globals_of(code) if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    defaults = zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    return values | dict(defaults) | (function.__kwdefaults__ or {})


@functools.lru_cache(maxsize=512)
def needs(code: CodeType, kept: frozenset[str] = frozenset()) -> frozenset[str] | None:
    """The names whose values before a call have an effect. None if the source is lost."""
    scope = liveness.scope_of(code)
    return liveness.Flow(scope, kept).into_call if scope else None


def methods(kind: type) -> dict[str, FunctionType]:
    """Those that the user wrote, but for the ones that build or restore an object."""
    found = {}
    for owner in filter(is_users, reversed(kind.__mro__)):
        for name, value in vars(owner).items():
            function = getattr(value, "fget", value)
            if isinstance(function, FunctionType) and not name.endswith(("init__", "state_dict")):
                found[name] = inspect.unwrap(function)
    return {name: f for name, f in found.items() if isinstance(f, FunctionType)}


@functools.lru_cache(maxsize=512)
def scratch(kind: type, called_first: frozenset[str]) -> frozenset[str]:
    """The attributes that its methods fill, and that none of them reads first.

    `called_first` has the methods that each turn calls before any other, written as `reset()`.
    """
    written, read, given = set(), set(), set()
    for name, function in methods(kind).items():
        first: dict[str, bool] = {}
        for this, after in itertools.pairwise(_instructions(function.__code__)):
            if this.opname in ("LOAD_ATTR", "STORE_ATTR"):
                is_write = this.opname == "STORE_ATTR" or after.argval in ("append", "extend")
                first.setdefault(this.argval, is_write)
        filled = {attribute for attribute, is_write in first.items() if is_write}
        written |= filled
        read |= first.keys() - filled
        if name == "set_epoch" or f"{name}()" in called_first:
            given |= filled
    return frozenset(written - read | given)


@functools.lru_cache(maxsize=512)
def _globals_of(code: CodeType) -> frozenset[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    return frozenset(i.argval for i in _instructions(code) if i.opname in loads)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)

"""Notice that a hook has changed a dataset, so that what was read ahead can be thrown away."""

import ctypes
import functools
import itertools
import types
from collections import deque
from collections.abc import Iterable
from multiprocessing import sharedctypes
from typing import Any

import numpy as np
import torch
import xxhash

from steadyrun.runtime import torch_private

_MOST_OBJECTS = 400
_MOST_ITEMS = 32  # of each container
_MOST_NUMBERS = 4096  # of each array
_READERS = ("__getitem__", "__getitems__", "__call__")
_PLAIN = (type(None), bool, int, float, np.generic)
_LIBRARIES = ("torch.nn.", "numpy", "steadyrun.base", "steadyrun.run", "logging", "threading")


def stamp(*things: object) -> list[object]:
    """A cheap summary of the settings that `things` can reach, the nearest first.

    It is taken at every step, so long containers and arrays are only sampled.
    """
    summary: list[object] = []
    waiting, seen = deque(things), set()
    while waiting and len(summary) < _MOST_OBJECTS:
        thing = waiting.popleft()
        if isinstance(thing, _PLAIN):
            summary.append(repr(thing))
        elif isinstance(thing, str | bytes):
            summary.append(thing)
        elif id(thing) not in seen:
            seen.add(id(thing))
            summary.append(_mark(thing))
            waiting.extend(_parts(thing))
    return summary


def _mark(thing: Any) -> object:
    if isinstance(thing, torch.Tensor):
        return id(thing), 0 if thing.is_inference() else torch_private.version(thing)
    if type(thing) is np.ndarray and not thing.dtype.hasobject:  # not a file's map: it is slow
        sample = thing.flat[:: max(thing.size // _MOST_NUMBERS, 1)]
        return thing.shape, xxhash.xxh3_64_intdigest(sample.tobytes())
    if isinstance(thing, sharedctypes.Synchronized | ctypes.c_int | ctypes.c_double):
        return thing.value
    return id(thing), len(thing) if isinstance(thing, list | tuple | dict | set | deque) else None


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, list | tuple):
        return thing[:: max(len(thing) // _MOST_ITEMS, 1)]
    if isinstance(thing, dict):
        return itertools.islice(thing.values(), _MOST_ITEMS)
    if isinstance(thing, types.MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, types.CellType):
        return [thing.cell_contents] if thing != types.CellType() else []
    if isinstance(thing, types.FunctionType):
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        return [*(thing.__closure__ or ()), *(value for value in named if value is not None)]
    if isinstance(thing, torch.Tensor | np.ndarray | types.ModuleType | type):
        return ()
    kind = type(thing)
    own = list(getattr(thing, "__dict__", {}).values())
    own += [getattr(thing, slot, None) for slot in getattr(kind, "__slots__", ())]
    if kind.__module__.startswith(_LIBRARIES):
        return own if isinstance(thing, torch.nn.Module) else ()
    for base in kind.__mro__:
        if not base.__module__.startswith(("builtins", "typing", "torch", "collections")):
            own += [v for k, v in vars(base).items() if k in _READERS or not k.startswith("__")]
    return own

"""Prints of all that some objects can reach and a checkpoint does not hold, at a bounded cost."""

import argparse
import functools
import io
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from steadyrun.proof import code
from steadyrun.proof.digests import ATOMS, digest
from steadyrun.runtime import generators, torch_private
from steadyrun.step.state import has_state

_OBJECTS = 20_000  # visited in one walk
_ITEMS = 64  # sampled from one container
_LIBRARY_DEPTH = 4  # libraries' objects are only searched for generators and models
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_SEQUENCES = (list, tuple, deque)
_NUMBERS = (*ATOMS, torch.Tensor, np.ndarray)
_walks = itertools.count()


def is_model_like(thing: object) -> bool:
    """Such a thing matters even if the loop only updates it, as it does an average of weights."""
    held = getattr(thing, "__dict__", {}).values() if code.is_users(type(thing)) else ()
    return has_state(thing) or any(isinstance(inner, nn.Module) for inner in held)


class Walk:
    """`prints` has a digest by path, with the name to show for it. The shortest path wins.

    `saved` are the things in a checkpoint. `passing` are names and attributes known to be set
    before they are read.
    """

    def __init__(self, roots: Mapping[str, Any], saved: Iterable[Any], passing: Set[str]) -> None:
        self.prints: dict[str, tuple[str, str]] = {}
        self._passing, self._number = frozenset(passing), next(_walks)
        self._seen: dict[int, object] = {}  # the objects are held, so that no id comes twice
        self._saved: set[int] = set()
        self._storages: set[int] = set()
        self._cover(list(saved))
        self._waiting = deque((name, name, value, 0) for name, value in roots.items())
        for _ in range(_OBJECTS):
            if not self._waiting:
                break
            self._visit(*self._waiting.popleft())

    def _cover(self, saved: list[Any]) -> None:
        """A `state_dict` of the user's own is trusted to hold all that is inside its object."""
        searched = [thing for thing in saved if _is_searched(thing)]
        self._saved |= set(map(id, searched))
        waiting = deque(thing for thing in saved if id(thing) not in self._saved)
        for thing in searched:
            if isinstance(thing, nn.Module):
                self._saved |= set(map(id, thing.modules()))
                self._storages |= set(map(_storage, _in_state_dict(thing)))
            else:
                waiting += [
                    thing.state,
                    *({**group, "params": None} for group in thing.param_groups),
                ]
                self._seen |= {id(x): x for x in (thing.param_groups, *thing.param_groups)}
        for _ in range(_OBJECTS):
            if not waiting:
                break
            thing = waiting.popleft()
            if isinstance(thing, torch.Tensor):
                self._storages.add(_storage(thing))
            elif not (
                _is_inert(thing)
                or isinstance(thing, FunctionType | MethodType)
                or id(thing) in self._seen
                or id(thing) in self._saved
            ):
                self._seen[id(thing)] = thing
                waiting += (inner for _, inner in _items(thing) or _attributes(thing).items())

    def _visit(self, path: str, name: str, thing: Any, foreign: int) -> None:
        """`foreign` counts the steps taken inside a library's objects."""
        if thing is None or (foreign and isinstance(thing, _NUMBERS)) or _is_clock(thing):
            return
        if isinstance(thing, ATOMS):
            self.prints[path] = name, digest(thing)
            return
        if id(thing) in self._seen or _is_inert(thing):
            return
        self._seen[id(thing)] = thing
        if (value := self._value(thing, foreign)) is not None:
            self.prints[path] = name, digest(value, _ITEMS)
        if isinstance(thing, FunctionType):
            self._follow(thing)
        elif items := _items(thing):
            for key, item in items if value is None else ():
                shown = f"{name}[{key!r}]" if len(thing) <= 8 and path == name else name
                self._waiting.append((f"{path}[{key!r}]", shown, item, foreign))
        elif not isinstance(thing, (*_NUMBERS, Iterator)) or code.is_users(type(thing)):
            self._enter(path, name, thing, foreign)

    def _value(self, thing: Any, foreign: int) -> Any:
        """What stands for `thing` as a whole, or None if only its parts do."""
        if generators.is_generator(thing):
            return np.frombuffer(digest(generators.state_of(thing)).encode(), np.uint8)
        if isinstance(thing, nn.Module):
            tensors = [t for t in _in_state_dict(thing) if _storage(t) not in self._storages]
            self._storages |= set(map(_storage, tensors))
            return tensors[:: len(tensors) // _ITEMS + 1] or None
        if foreign or id(thing) in self._saved:
            return None
        if isinstance(thing, torch.Tensor):
            return None if _storage(thing) in self._storages else thing
        if isinstance(thing, np.ndarray):
            return None if thing.base is not None and id(thing.base) in self._seen else thing
        if isinstance(thing, Optimizer):
            return None if id(thing.state) in self._seen else list(thing.state.values())
        if has_state(thing):
            return _attributes(thing)
        if isinstance(thing, (*_SEQUENCES, Set)):
            return None if self._has_parts(thing) else thing
        if isinstance(thing, Iterator) and not code.is_users(type(thing)):
            return self._number  # its place cannot be read, and what holds one moves it on
        return None

    def _has_parts(self, container: Any) -> bool:
        """Whether it holds objects or saved tensors, and not merely numbers."""
        return len(container) <= _ITEMS and any(
            _storage(item) in self._storages
            if isinstance(item, torch.Tensor)
            else hasattr(item, "__dict__") or generators.is_generator(item)
            for item in container
        )

    def _enter(self, path: str, name: str, thing: Any, foreign: int) -> None:
        kind, parts = type(thing), _attributes(thing)
        if isinstance(thing, MethodType | functools.partial):
            held = (
                [thing.__self__, thing.__func__] if isinstance(thing, MethodType) else [thing.func]
            )
            self._waiting += ((path, name, inner, foreign) for inner in held)
            parts = dict(enumerate(getattr(thing, "args", ()))) | getattr(thing, "keywords", {})
        elif isinstance(thing, nn.Module):
            parts = _parts_of_module(thing)
        elif isinstance(thing, Optimizer):
            own = code.is_users(kind) and _is_searched(thing)
            parts = {
                k: v
                for k, v in parts.items()
                if isinstance(v, Optimizer) or (own and k != "defaults")
            }
        elif isinstance(thing, DataLoader):
            wanted = ("dataset", "generator", "sampler", "batch_sampler", "collate_fn")
            parts = {key: getattr(thing, key) for key in wanted}
        elif has_state(thing):
            return
        elif not (code.is_users(kind) or isinstance(thing, SimpleNamespace | argparse.Namespace)):
            if kind.__module__.startswith("steadyrun.") or foreign >= _LIBRARY_DEPTH:
                return
            foreign += 1
        for function in code.methods(kind).values():
            self._waiting.append((path, name, function, 0))
        scratch = code.scratch(kind, self._passing)  # type: ignore[arg-type]
        for key, inner in parts.items():
            if key not in scratch and f".{key}" not in self._passing:
                is_own = code.is_users(type(inner))
                shown = f"{name}.{key}" if path == name else name
                self._waiting.append((f"{path}.{key}", shown, inner, 0 if is_own else foreign))

    def _follow(self, function: FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self._waiting.append((function.__name__, function.__name__, wrapped, 0))
        if not code.is_users(function):
            return
        values = code.outer_values(function)
        needed = code.needs(
            function.__code__, frozenset(k for k in values if is_model_like(values[k]))
        )
        for name, value in values.items():
            if (needed is None or name in needed) and name not in self._passing:
                # Two functions may each have a variable of one name.
                path = name if name not in self.prints else f"{function.__qualname__} {name}"
                self._waiting.append((path, name, value, 0))
        self._waiting += (
            (f"{function.__name__}.{key}", f"{function.__name__}.{key}", value, 0)
            for key, value in vars(function).items()
        )


def _is_searched(thing: object) -> bool:
    """Whether torch's own `state_dict` saves it, which leaves out ordinary attributes."""
    if isinstance(thing, nn.Module):
        return not code.is_users(type(thing)) or type(thing).state_dict is nn.Module.state_dict
    return isinstance(thing, Optimizer) and type(thing).state_dict is Optimizer.state_dict


def _in_state_dict(module: nn.Module) -> list[torch.Tensor]:
    buffers = (
        buffer
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if torch_private.is_persistent(part, name)
    )
    return [t for t in (*module.parameters(), *buffers) if not nn.parameter.is_lazy(t)]


def _parts_of_module(module: nn.Module) -> dict[Any, Any]:
    kind, children = type(module), dict(module.named_children())
    if kind.get_extra_state is not nn.Module.get_extra_state or kind.__module__.startswith(
        ("torch.nn.parallel", "torch._dynamo")
    ):
        return children
    own = {k: v for k, v in vars(module).items() if k not in _OF_ANY_MODULE}
    if not code.is_users(kind):  # its private attributes and derived weights are its own affair
        own = {k: v for k, v in own.items() if k[0] != "_" and getattr(v, "grad_fn", None) is None}
    return own | dict(module.named_buffers(recurse=False)) | children


def _items(thing: object) -> list[tuple[Any, Any]]:
    """The first few. A dict that only gains keys is taken for a cache."""
    if isinstance(thing, dict):
        keyed = itertools.islice(thing.items(), _ITEMS)
        return [(key if isinstance(key, (*ATOMS, tuple)) else id(key), v) for key, v in keyed]
    return list(itertools.islice(enumerate(thing), _ITEMS)) if isinstance(thing, _SEQUENCES) else []


def _attributes(thing: object) -> dict[Any, Any]:
    slots = getattr(type(thing), "__slots__", ()) if code.is_users(type(thing)) else ()
    return {k: getattr(thing, k, None) for k in slots} | dict(getattr(thing, "__dict__", {}))


def _is_inert(thing: object) -> bool:
    reports = type(thing).__module__.partition(".")[0] in ("torchmetrics", "logging", "tqdm")
    return reports or isinstance(thing, (*ATOMS, type, ModuleType, io.IOBase))


def _is_clock(thing: object) -> bool:
    clocks = (time.time, time.monotonic, time.perf_counter)
    return type(thing) is float and thing > 100 and any(0 <= now() - thing < 600 for now in clocks)


def _storage(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views."""
    tensor = torch_private.local(tensor)
    is_plain = tensor.layout == torch.strided and type(tensor) in (torch.Tensor, nn.Parameter)
    if is_plain and tensor.device.type != "xla":
        return tensor.untyped_storage().data_ptr() or id(tensor)
    return id(tensor)

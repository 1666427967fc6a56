"""Batches are tensors, nested in tuples, lists and dicts among other values."""

import copy
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, default_collate

from steadyrun.errors import BadInput
from steadyrun.runtime import torch_private

Collate = Callable[[Any], Any]

IF_READY_MADE = "If they are ready-made batches, give DataLoader(data, batch_size=None)."

_DEEPEST = 4  # objects inside objects
_MOST_LEAVES = 10_000  # of one object, which may point at the whole dataset


def stack(examples: Any) -> Any:
    try:
        return default_collate(examples)
    except (TypeError, RuntimeError) as error:
        raise BadInput(
            f"Cannot stack these examples into a batch ({error}). Expected tensors, arrays or "
            "numbers of one shape, alone or in tuples or dicts; for anything else give collate=. "
            f"{IF_READY_MADE}"
        ) from error


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu:
            return batch.pin_memory().to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({name: to_device(value, device) for name, value in batch.items()})
        return moved
    if hasattr(batch, "to"):  # such as a packed sequence, part of which must stay on the CPU
        return batch.to(device)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(to_device(item, device) for item in batch))
    if isinstance(batch, list | tuple):
        return type(batch)(to_device(item, device) for item in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch)):
            object.__setattr__(record, name, to_device(getattr(batch, name), device))
        return record
    return batch


def length(batch: Any) -> int:
    """The number of examples in a batch that someone else made."""
    tensors = (leaf for leaf in _leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim())
    return next(map(len, tensors), 0) or next((shape[0] for shape in shapes(batch) if shape), 1)


def shapes(item: Any) -> list[tuple[int, ...]]:
    """Of the tensors and arrays in `item`. A number beside them has the shape ()."""
    parts = list(item.values()) if isinstance(item, Mapping) else item
    parts = parts if isinstance(parts, list | tuple) else ()
    numbers = [() for part in parts if isinstance(part, int | float | np.number)]
    leaves = _leaves(item, _DEEPEST)
    return [tuple(x.shape) for x in leaves if isinstance(x, torch.Tensor | np.ndarray)] + numbers


def digest(examples: Any, *, deep: bool = False) -> str:
    """A hash of the numbers and text in `examples`, and if `deep` in the objects among them."""
    total = xxhash.xxh3_64()
    for leaf in _leaves(examples, _DEEPEST if deep else 0):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf = leaf.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            total.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        elif isinstance(leaf, int | float | str | bytes | np.generic):
            total.update(ascii(leaf.item() if isinstance(leaf, np.generic) else leaf).encode())
    return total.hexdigest()


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Containers are always opened, and other objects down to `depth`."""
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner, depth)
    elif depth and (inside := _inside(value)) is not None:
        yield from itertools.islice(_leaves(inside, depth - 1), _MOST_LEAVES)
    else:
        yield value


def _inside(value: Any) -> Any:
    """What an object such as a dataclass, a graph or an image holds; None if it is a leaf."""
    if isinstance(value, torch.Tensor):
        return torch_private.sparse_parts(value) if value.is_sparse else None
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.hasobject else None
    if isinstance(value, np.generic | str | types.ModuleType | Dataset) or callable(value):
        # A graph of torch_geometric can be called, and tells what it holds.
        return value.to_dict() if callable(value) and hasattr(type(value), "to_dict") else None
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if isinstance(item, int | float | str))
    if hasattr(value, "__array_interface__"):
        return [np.asarray(value)]
    slots = (slot for kind in type(value).__mro__ for slot in getattr(kind, "__slots__", ()))
    names = [*getattr(value, "__dict__", ()), *(s for s in slots if not s.startswith("__"))]
    return [getattr(value, name, None) for name in names] or None

"""Batches are tensors, nested in tuples, lists and dicts among other values."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from steadyrun.errors import BadInput

Collate = Callable[[Any], Any]


def stack(examples: Any) -> Any:
    try:
        return default_collate(examples)
    except (TypeError, RuntimeError) as error:
        raise BadInput(
            f"Cannot stack these examples into a batch ({error}). Expected tensors, arrays or "
            "numbers of one shape, alone or in tuples or dicts; for anything else give collate=."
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
    return next(map(len, tensors), 1)


def digest(examples: Any) -> str:
    """A hash of the numbers and text in `examples`."""
    total = xxhash.xxh3_64()
    for leaf in _leaves(examples):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf = leaf.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            total.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        elif isinstance(leaf, int | float | str | bytes | np.generic):
            total.update(ascii(leaf.item() if isinstance(leaf, np.generic) else leaf).encode())
    return total.hexdigest()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner)
    else:
        yield value

"""Short prints of values, which are the same in every process."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch

from steadyrun.base import files
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.runtime.torch_private import local

ATOMS = (bool, int, float, complex, str, bytes, np.generic, type(None))


def digest(value: Any, most: int | None = None) -> str:
    """Of nested tensors, arrays and plain values. With `most`, large parts are only sampled."""
    pieces = itertools.islice(_pieces(value, most), most)
    return files.checksum("\0".join(pieces).encode(errors="backslashreplace"))


def _pieces(value: Any, most: int | None) -> Iterator[str]:
    if isinstance(value, ATOMS):
        yield repr(value)
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield _of_numbers(value, most)
    elif isinstance(value, Mapping):
        yield f"{len(value)} keys"
        for pair in value.items():
            yield from _pieces(pair, most)
    elif isinstance(value, Set):
        yield f"{len(value)} members"
        yield from sorted(digest(member, most) for member in value) if most is None else ()
    elif isinstance(value, list | tuple | deque):
        yield f"{len(value)} items"
        for item in reversed(value):  # what grows does so at its end
            yield from _pieces(item, most)
    else:
        yield type(value).__name__


def _of_numbers(value: Any, most: int | None) -> str:
    if isinstance(value, torch.Tensor):
        value = local(value.detach())
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            return "tensor"
    elif value.dtype.hasobject:
        return "array"
    shape, limit = tuple(value.shape), math.inf if most is None else 256 * most
    if (size := math.prod(shape)) > limit:
        value = value[:: math.ceil(size / limit)]
        value = value.reshape(-1)[: int(limit)]
    content = raw_bytes(value) if isinstance(value, torch.Tensor) else value.tobytes()
    return f"{shape} {files.checksum(content)}"

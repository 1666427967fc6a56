"""Nested state as JSON plus named tensors, so that nothing needs pickling."""

import base64
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from steadyrun.errors import BadInput
from steadyrun.runtime import torch_private

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def split(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, named by where they were under `path`.

    Every JSON object in the result has one key, which says what type it stands for.
    """

    def inner(item: Any, name: object) -> Any:
        return split(item, f"{path}/{name}", tensors)

    if isinstance(value, np.number | np.bool_):
        return {"number": inner(np.array(value), "value")}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, torch.Tensor) and value.is_sparse:
        parts = *torch_private.sparse_parts(value), list(value.shape), value.is_coalesced()
        return {"sparse": inner(list(parts), "sparse")}
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        while path in tensors:  # the keys 1 and "1" spell the same
            path += "'"
        tensors[path] = value.detach()
        return {"tensor": path}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
        native = value.astype(value.dtype.name, order="C")
        return {"array": split(torch.from_numpy(native), path, tensors)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"dict": [[inner(k, "key"), inner(v, k)] for k, v in value.items()]}
    if isinstance(value, list):
        return [inner(item, index) for index, item in enumerate(value)]
    if isinstance(value, deque):
        return {"deque": [split(list(value), path, tensors), value.maxlen]}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: split(list(value), path, tensors)}
    raise BadInput(
        f"Cannot save {path}, a {type(value).__name__}. Expected state made of tensors, arrays, "
        "numbers, text, bytes, lists, tuples, sets and dicts."
    )


class Copy:
    """State as it is now, kept on the host."""

    def __init__(self, value: Any) -> None:
        tensors: dict[str, torch.Tensor] = {}
        self._tree = split(value, "state", tensors)
        self._tensors = {name: (t.to("cpu", copy=True), t.device) for name, t in tensors.items()}

    def matches(self, value: Any) -> bool:
        tensors: dict[str, torch.Tensor] = {}
        if split(value, "state", tensors) != self._tree:
            return False
        return all(torch.equal(t.cpu(), self._tensors[name][0]) for name, t in tensors.items())

    def value(self) -> Any:
        return join(self._tree, lambda name: self._tensors[name][0].to(self._tensors[name][1]))


def join(node: Any, read: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `split`."""
    if isinstance(node, list):
        return [join(item, read) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, content)] = node.items()
    if tag == "tensor":
        return read(content)
    content = join(content, read)
    match tag:
        case "float":
            return float(content)
        case "number":
            return content[()]
        case "array":
            return content.numpy()
        case "bytes":
            return base64.b64decode(content)
        case "dict":
            return dict(content)
        case "deque":
            return deque(*content)
        case "sparse":
            *parts, coalesced = content
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)
    return _COLLECTIONS[tag](content)

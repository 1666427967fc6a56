"""Parameters whose values are read only when they are needed, and only in the rows needed.

Until then such a parameter has its shape and type, and takes no memory: every entry is the same
NaN, so that a use by mistake shows.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Read = Callable[[slice], Tensor]  # the given rows, in any type

_SOURCE = "steadyrun_source"


def defer(parameter: Tensor, read: Read | None, dtype: torch.dtype | None = None) -> None:
    """Without `read` it is blank, for a checkpoint to fill."""
    dtype = dtype or parameter.dtype
    filler = torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype)
    parameter.data = filler.expand(parameter.shape)
    vars(parameter)[_SOURCE] = read


def is_deferred(parameter: Tensor) -> bool:
    return _SOURCE in vars(parameter)


def source(parameter: Tensor) -> Read | None:
    read: Read | None = vars(parameter).get(_SOURCE)
    return read


def values(parameter: Tensor) -> Tensor:
    """Those of any parameter, which stays as it is."""
    read = source(parameter)
    return read(slice(None)).to(parameter.dtype) if read else parameter.detach()


def retype(parameter: Tensor, dtype: torch.dtype) -> None:
    """Change the type of any parameter, without reading a deferred one."""
    if is_deferred(parameter):
        defer(parameter, source(parameter), dtype)
    else:
        parameter.data = parameter.data.to(dtype)


def load(parameter: Tensor, rows: slice | None = None) -> None:
    """Read a deferred parameter. Other rows than `rows` are never touched, so take no memory."""
    if not is_deferred(parameter):
        return
    # A copy, also because weights mapped from a file are not aligned, and sums depend on that.
    loaded, part = torch.empty(parameter.shape, dtype=parameter.dtype), rows or slice(None)
    read, place = vars(parameter).pop(_SOURCE), loaded[part] if rows else loaded
    if place.numel():
        place.copy_(read(part) if read else parameter.detach().as_strided((), ()))
    parameter.data = loaded


def adopt(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Have the deferred parameters that are in `state` take its tensors, without a copy."""
    for name, parameter in model.named_parameters():
        if is_deferred(parameter) and name in state:
            del vars(parameter)[_SOURCE]
            parameter.data = state[name]


def load_all(model: nn.Module) -> None:
    for parameter in model.parameters():
        load(parameter)

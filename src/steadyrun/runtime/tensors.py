"""The bytes of a tensor, and the rows of it that this rank holds."""

import weakref
from typing import Any

import torch
from torch import nn

from steadyrun.errors import BadInput
from steadyrun.runtime.torch_private import local

# The models whose frozen parameters nothing writes to. A script may write to its own, as to those
# of a teacher that follows the student.
CONSTANT_WHERE_FROZEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The bytes of a tensor; no copy is made if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy().data


def local_rows(tensor: Any) -> range:
    """The rows that this rank holds."""
    if local(tensor) is tensor:
        return range(len(tensor) if tensor.dim() else 1)
    if not tensor.placements[0].is_shard(0):
        raise BadInput("This optimizer's state cannot be sharded by rows. Use AdamW, or ddp.")
    mesh = tensor.device_mesh
    start = min(-(-len(tensor) // mesh.size()) * mesh.get_local_rank(), len(tensor))
    return range(start, start + len(local(tensor)))


def as_shard(rows: torch.Tensor, like: Any) -> torch.Tensor:
    shard: torch.Tensor = type(like.data).from_local(
        rows.to(like.device, copy=True),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    return shard

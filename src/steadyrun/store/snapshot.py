"""Copy live tensors aside, so that training can go on while they are written.

The optimizer's state and the average change only in an update, so they are copied during the next
pass. The model is copied at once: a pass may change parameters (`max_norm`, a write to `.data`),
and nothing cheaper than the copy would tell. Only what is promised to be constant is never copied,
and is hashed once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from steadyrun.base import files
from steadyrun.runtime import torch_private
from steadyrun.runtime.tensors import raw_bytes

# Below this a copy takes less time than handing it to another thread.
_WORTH_DEFERRING = 1 << 18
_SAMPLED = 251  # entries of a constant that are looked at in every save


@dataclass(frozen=True)
class Shard:
    """This rank's rows of a tensor."""

    tensor: torch.Tensor
    start: int
    shape: tuple[int, ...]  # of the whole
    steady: bool = False  # changes only in an update, so it can be copied during the next pass
    external: bool = False  # record its checksum alone
    constant: bool = False  # nothing is meant to change it
    checksum: str | None = None  # if it is known already

    @property
    def stop(self) -> int:
        return self.start + (len(self.tensor) if self.shape else 1)


class Snapshot:
    """Reuses its buffers from one save to the next: fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, tuple[object, str]] = {}
        self._deferred: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._transfer: torch.cuda.Event | None = None

    def begin(self, shards: Mapping[str, Shard], *, copy: bool) -> dict[str, Shard]:
        """Shards that are ready once `finish` returns. All but the constant are on the CPU.

        Without `copy` the caller leaves the live tensors alone until they are written.
        """
        staged, on_cuda = {}, False
        for name, shard in shards.items():
            live = shard.tensor
            if shard.constant or shard.external:
                staged[name] = replace(shard, checksum=self._checksum(name, live))
                continue
            if live.is_cpu and not copy:
                staged[name] = shard
                continue
            buffer = self._buffer(name, live)
            staged[name] = replace(shard, tensor=buffer)
            if shard.steady and live.is_cpu and live.nbytes >= _WORTH_DEFERRING:
                self._deferred.append((buffer, live))
            else:
                # On CUDA the stream orders this copy before the next update.
                buffer.copy_(live, non_blocking=live.is_cuda)
                on_cuda |= live.is_cuda
        self._transfer = torch.cuda.current_stream().record_event() if on_cuda else None
        return staged

    def finish(self) -> None:
        """Make the deferred copies."""
        deferred, self._deferred = self._deferred, []
        for buffer, live in deferred:
            _copy_on_one_thread(buffer, live)
        if self._transfer is not None:
            self._transfer.synchronize()

    def _checksum(self, name: str, constant: torch.Tensor) -> str:
        """Made again only on a sign that the promise was broken."""
        sample = constant.reshape(-1)[:: constant.numel() // _SAMPLED | 1]
        signs = torch_private.version(constant), constant.shape, bytes(raw_bytes(sample))
        if name not in self._checksums or self._checksums[name][0] != signs:
            self._checksums[name] = signs, files.checksum(raw_bytes(constant))
        return self._checksums[name][1]

    def _buffer(self, name: str, like: torch.Tensor) -> torch.Tensor:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape != like.shape or buffer.dtype != like.dtype:
            buffer = torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
            self._buffers[name] = buffer
        return buffer


def _copy_on_one_thread(buffer: torch.Tensor, live: torch.Tensor) -> None:
    """`copy_` would start a second team of threads, which fights the forward pass for cores."""
    if live.dim() and live.is_contiguous() and live.stride(-1) == 1:
        buffer.view(torch.uint8).numpy()[...] = live.view(torch.uint8).numpy()
    else:
        buffer.copy_(live)

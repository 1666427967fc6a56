"""This process among the others: its rank, and how they all agree."""

import atexit
import datetime
import functools
import pickle
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from steadyrun.base import launcher
from steadyrun.errors import BadInput, Error
from steadyrun.runtime import torch_private
from steadyrun.runtime.devices import pick_device

T = TypeVar("T")

# A dead peer closes its sockets, which is noticed at once. A live one may be paused, tokenising
# or waiting for the disk, so waiting for it has no practical limit.
_PATIENCE = datetime.timedelta(days=20)
_FRAME = 512
_HEADER = 8

_out_of_step = False  # this rank has failed, and the others may be waiting in a collective


class PeerLost(Error):
    """Another process of this run has ended."""


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None  # gloo, so that agreeing never reads from an accelerator

    @classmethod
    def join(cls, device_name: str) -> "World":
        """Meet the other processes that a launcher started, if there are any."""
        device = pick_device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if launcher.place().size > 1 and not dist.is_initialized():
            _start_process_group(device)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls(device)
        return cls(device, dist.get_rank(), dist.get_world_size(), _control_group(dist.group.WORLD))

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. Small values take a single exchange."""
        if self.group is None:
            return [value]
        payload = pickle.dumps(value)
        try:
            frames = self._exchange(len(payload).to_bytes(_HEADER) + payload)
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank.") from error
        return [
            value if rank == self.rank else pickle.loads(frame.numpy().data[_HEADER:])
            for rank, frame in enumerate(frames)
        ]

    def alone(self) -> "World":
        """For a rank that has failed: the others are elsewhere, so it agrees only with itself."""
        return replace(self, group=None)

    def note_failure(self) -> None:
        """This rank has left the others, so its exit must not wait for them."""
        global _out_of_step
        _out_of_step = True

    def check_one_run(self, folder: str) -> None:
        """srun is also used to start unrelated runs side by side."""
        if launcher.place().by_srun and len(folders := sorted(set(self.gather(folder)))) > 1:
            raise BadInput(
                f"The tasks of this srun train one run together, but name both {folders[0]} and "
                f"{folders[1]}. For a run in each task, export WORLD_SIZE=1."
            )

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def on_chief(self, action: Callable[[], T]) -> T:
        """Call `action` on rank 0 alone. Every rank gets its result, or its known error."""
        outcome: T | Error | None = None
        if self.is_chief:
            try:
                outcome = action()
            except Error as error:
                outcome = error
        shared = self.gather(outcome)[0]
        if isinstance(shared, Error):
            raise shared
        return shared  # type: ignore[return-value]

    def _exchange(self, message: bytes) -> list[torch.Tensor]:
        frames = self._all_frames(message, _FRAME)
        lengths = [_HEADER + int.from_bytes(frame.numpy().data[:_HEADER]) for frame in frames]
        long = [rank for rank, length in enumerate(lengths) if length > _FRAME]
        if len(long) > 1:
            return self._all_frames(message, max(lengths))
        for rank in long:  # the chief's news, as a rule: the others need not pad theirs to match
            frames[rank] = _frame(message, lengths[rank])
            dist.broadcast(frames[rank], rank, group=self.group)
        return frames

    def _all_frames(self, message: bytes, length: int) -> list[torch.Tensor]:
        frames = list(torch.empty(self.size, length, dtype=torch.uint8))
        dist.all_gather(frames, _frame(message, length), group=self.group)
        return frames


def _frame(message: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message[:length].ljust(length, b"\0")), dtype=torch.uint8)


def _start_process_group(device: torch.device) -> None:
    rank, size = launcher.place().rank, launcher.place().size
    store, *_ = next(rendezvous(launcher.meeting_place(), rank, size, timeout=_PATIENCE))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=PrefixStore(_fresh_prefix(store, rank, size), store),
        rank=rank,
        world_size=size,
        timeout=_PATIENCE,
    )
    atexit.register(_leave, device)


def _leave(device: torch.device) -> None:
    """NCCL's orderly end waits for every rank, which after a failure is for ever."""
    if not dist.is_initialized():
        return
    if device.type == "cuda" and (_out_of_step or hasattr(sys, "last_value")):
        torch_private.abort_process_groups()
    else:
        dist.destroy_process_group()


def _fresh_prefix(store: Store, rank: int, size: int) -> str:
    """A name for this attempt's keys, which every rank gets from a rank 0 that is alive.

    After a restart torchrun's store still holds the addresses of the dead. Its count of restarts
    will not do as a name, since each machine keeps its own.
    """
    mine = secrets.token_hex(8)
    if rank == 0:
        store.set("steadyrun/chief", mine)
        for other in range(1, size):
            store.set(store.get(f"{mine}/{other}").decode(), mine)
        return mine
    while not store.check([mine]):
        store.set(f"{store.get('steadyrun/chief').decode()}/{rank}", mine)
        time.sleep(0.05)
    return store.get(mine).decode()


@functools.cache
def _control_group(default_group: object) -> Any:
    # gloo's threads need the interpreter to let go of the last tensors, and abort if it has gone.
    atexit.register(time.sleep, 0.1)
    return dist.new_group(backend="gloo", timeout=_PATIENCE)

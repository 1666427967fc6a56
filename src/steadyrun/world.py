"""This process among the others: its rank, its device, and how they all agree."""

import atexit
import contextlib
import datetime
import functools
import os
import pickle
import random
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from steadyrun import lifeline
from steadyrun.errors import BadInput, Error, require

T = TypeVar("T")

# A dead peer closes its sockets, which is noticed at once. A live one may be paused, tokenising
# or waiting for the disk, so waiting for it has no practical limit.
_PATIENCE = datetime.timedelta(days=20)
_FRAME = 512
_HEADER = 8


class PeerLost(Error):
    """Another process of this run has ended."""


def pick_device(name: str = "auto") -> torch.device:
    """The device that `name` stands for in this process; "auto" is CUDA, else MPS, else CPU."""
    if name == "auto":
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        mps = alone and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if name in ("xla", "mps") and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise BadInput(f"--device {name} runs in one process. Leave out --nproc and torchrun.")
    if name == "xla":
        xla_device: torch.device = require("torch_xla", "tpu").device()
        return xla_device
    kind, _, index = name.partition(":")
    if kind == "cuda" and (not index or index.isdecimal()):
        number = int(index or os.environ.get("LOCAL_RANK", "0"))
        processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if gpus and processes > (1 if index else gpus):
            raise BadInput(
                f"{processes} processes need a GPU each, and this machine has {gpus}. "
                "Use --device cuda without a number, and no more processes than GPUs."
            )
        if number < gpus:
            return torch.device(kind, number)
    elif name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    raise BadInput(f"There is no device {name!r} here. Use --device auto or --device cpu.")


def pick_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "fp32"


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def seed_generators(secret: int, device: torch.device | None = None) -> None:
    """Seed the global generators one by one: `torch.manual_seed` costs a hundred times as much."""
    random.seed(secret)
    np.random.seed(secret >> 32)
    torch.default_generator.manual_seed(secret)
    if device is None or device.type == "cpu":
        return
    if device.type == "xla":
        require("torch_xla", "tpu").manual_seed(secret >> 33)
    else:
        getattr(torch, device.type).manual_seed(secret)


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None  # gloo, so that agreeing never reads from an accelerator

    @classmethod
    def join(cls, device_name: str) -> "World":
        """Meet the other processes that torchrun started, if there are any."""
        device = pick_device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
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
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    place = os.environ.get(lifeline.MEETING_PLACE, "env://")
    store, *_ = next(rendezvous(place, rank, size, timeout=_PATIENCE))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=PrefixStore(_fresh_prefix(store, rank, size), store),
        rank=rank,
        world_size=size,
        timeout=_PATIENCE,
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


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

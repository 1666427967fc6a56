"""This process among the others: its rank, its device, and how they all agree."""

import atexit
import contextlib
import datetime
import functools
import os
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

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
    if name == "xla":
        xla_device: torch.device = require("torch_xla", "tpu").device()
        return xla_device
    kind, _, index = name.partition(":")
    if kind == "cuda" and (not index or index.isdecimal()):
        number = int(index or os.environ.get("LOCAL_RANK", 0))
        if number < torch.cuda.device_count():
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
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(_HEADER) + payload
        frames = self._exchange(message, _FRAME)
        longest = max(int.from_bytes(frame[:_HEADER]) for frame in frames) + _HEADER
        if longest > _FRAME:
            frames = self._exchange(message, longest)
        return [pickle.loads(frame[_HEADER:]) for frame in frames]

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

    def _exchange(self, message: bytes, length: int) -> list[bytes]:
        frame = bytearray(message[:length].ljust(length, b"\0"))
        everyone = torch.empty(self.size, length, dtype=torch.uint8)
        try:
            mine = torch.frombuffer(frame, dtype=torch.uint8)
            dist.all_gather(list(everyone), mine, group=self.group)
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank.") from error
        return [row.tobytes() for row in everyone.numpy()]


def _start_process_group(device: torch.device) -> None:
    if device.type == "xla":
        raise BadInput("--device xla runs in one process. Leave out --nproc and torchrun.")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@functools.cache
def _control_group(default_group: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)

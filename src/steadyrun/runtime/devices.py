"""The device of this process, its precision and generators, and torch's global switches."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from steadyrun.base import console, launcher
from steadyrun.config import Config
from steadyrun.errors import BadInput, require
from steadyrun.runtime import torch_private
from steadyrun.runtime.threads import usual_threads

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"  # cuBLAS repeats its bits only with a fixed workspace


def pick_device(name: str = "auto") -> torch.device:
    """The device that `name` stands for in this process; "auto" is CUDA, else MPS, else CPU."""
    place = launcher.place()
    if name == "auto":
        mps = place.size == 1 and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if name in ("xla", "mps") and place.size > 1:
        raise BadInput(f"--device {name} runs in one process. Leave out --nproc and torchrun.")
    if name == "xla":
        xla_device: torch.device = require("torch_xla", "tpu").device()
        return xla_device
    kind, _, index = name.partition(":")
    if kind == "cuda" and (not index or index.isdecimal()):
        number, processes = int(index or place.local_rank), place.local_size
        if place.by_srun and "SLURM_GPUS_PER_TASK" in os.environ:  # it sees only its own
            number, processes = int(index or 0), 1
        gpus = torch.cuda.device_count()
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
    if device.type != "cuda":
        return "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
    return "fp16" if has_tensor_cores else "fp32"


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
    elif device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(secret)
    else:
        torch.mps.manual_seed(secret)


@contextlib.contextmanager
def borrowed_generators(device: torch.device | None = None) -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type in ("cuda", "mps"):
            backend = getattr(torch, device.type)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        elif device is not None and device.type == "xla":
            xla = require("torch_xla.core.xla_model", "tpu")
            undo.callback(xla.set_rng_state, xla.get_rng_state())
        yield


def recompute_options() -> dict[str, Any]:
    """For torch's `checkpoint`, which replays the generators of the CPU and CUDA but not MPS."""
    if torch.compiler.is_compiling() or not torch.backends.mps.is_available():
        return {"use_reentrant": False}
    return {"use_reentrant": False, "context_fn": _replaying_mps}


def _replaying_mps() -> tuple[contextlib.AbstractContextManager[None], ...]:
    """What surrounds a block's first pass, and its second."""
    return contextlib.nullcontext(), _MPSGeneratorAt(torch.mps.get_rng_state())


class _MPSGeneratorAt(contextlib.AbstractContextManager[None]):
    """A class, because each backward pass through a block enters it again."""

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._later = torch.mps.get_rng_state()
        torch.mps.set_rng_state(self._state)

    def __exit__(self, *error: object) -> None:
        torch.mps.set_rng_state(self._later)


@contextlib.contextmanager
def borrowed_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads:
            torch.set_num_threads(before)


@contextlib.contextmanager
def training_switches(config: Config, device: torch.device) -> Iterator[None]:
    """Set torch's global switches for training, and put them back afterwards."""
    # A script keeps the threads that it has, unless they would depend on how it was launched.
    chooses = config.parallel == "ordered" or launcher.place().by_srun
    threads = config.threads or (usual_threads(config.parallel) if chooses else None)
    with borrowed_threads(threads), torch.enable_grad(), contextlib.ExitStack() as undo:
        if config.deterministic:
            undo.enter_context(_repeating_bits(device, compiles=config.compile))
        yield


@contextlib.contextmanager
def _repeating_bits(device: torch.device, *, compiles: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if device.type == "mps":
            console.warn(
                "On an Apple GPU the gradients of embeddings do not repeat their bits. A resumed "
                "run sees the same examples, but may not end identical to an undisturbed one. "
                "--device cpu keeps that promise, and --no-deterministic silences this warning."
            )
        if device.type == "cuda":
            if _CUBLAS not in os.environ:
                os.environ[_CUBLAS] = ":4096:8"
                undo.callback(os.environ.pop, _CUBLAS, None)
            cudnn = torch.backends.cudnn  # else it picks kernels by timing them
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = False
        # A CPU needs it too: the gradient of `table[indices]` is summed by racing threads.
        if device.type in ("cpu", "cuda") and not torch.are_deterministic_algorithms_enabled():
            undo.enter_context(torch_private.deterministic(warn_only=device.type == "cpu"))
            if compiles or torch_private.has_loaded_compiler():
                undo.enter_context(torch_private.deterministic_compiler())
        yield

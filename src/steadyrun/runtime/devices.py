"""The device of this process, its precision and generators, and torch's global switches."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from steadyrun.config import Config
from steadyrun.errors import BadInput, require
from steadyrun.runtime import torch_private

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"  # cuBLAS repeats its bits only with a fixed workspace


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
def borrowed_generators(device: torch.device | None = None) -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type in ("cuda", "mps"):
            backend = getattr(torch, device.type)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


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
    with borrowed_threads(config.threads), torch.enable_grad(), contextlib.ExitStack() as undo:
        if device.type == "cuda":
            if _CUBLAS not in os.environ:
                os.environ[_CUBLAS] = ":4096:8"
                undo.callback(os.environ.pop, _CUBLAS, None)
            matmul = torch.backends.cuda.matmul
            undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
            if config.deterministic:  # else cuDNN picks kernels by timing them
                cudnn = torch.backends.cudnn
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = False
        # A CPU needs it too: the gradient of `table[indices]` is summed by racing threads.
        wanted = config.deterministic and device.type in ("cpu", "cuda")
        if wanted and not torch.are_deterministic_algorithms_enabled():
            undo.enter_context(torch_private.deterministic(warn_only=device.type == "cpu"))
        yield

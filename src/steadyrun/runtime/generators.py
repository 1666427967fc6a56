"""The state of the random generators of Python, NumPy and torch."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_KINDS = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
    torch.Generator,
)


def is_generator(thing: object) -> bool:
    return isinstance(thing, _KINDS) and not isinstance(thing, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return _as_array(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(_as_tuple(state))
    elif isinstance(generator, np.random.RandomState | torch.Generator):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def global_states(device: torch.device) -> dict[str, Any]:
    states = {
        "python": _as_array(random.getstate()),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state_all()
    if device.type == "mps":
        states["mps"] = torch.mps.get_rng_state()
    return states


def set_global_states(states: Mapping[str, Any]) -> None:
    """The states of devices that this machine lacks are passed over."""
    random.setstate(_as_tuple(states["python"]))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"])


def _as_array(state: Any) -> Any:
    """Python's 625 words would each be a number in a checkpoint's manifest."""
    version, words, gaussian = state
    return version, np.array(words, np.uint32), gaussian


def _as_tuple(state: Any) -> Any:
    version, words, gaussian = state
    return version, tuple(words.tolist()), gaussian

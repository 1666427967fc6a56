"""What `state=` takes, and how each kind is put back in place."""

import copy
import functools
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from steadyrun.errors import BadInput
from steadyrun.runtime import generators
from steadyrun.step.state import has_state

_KIND = "steadyrun:kind"  # marks a dict that stands for another type
_PLACES = (torch.Tensor, np.ndarray, list, dict, set, deque)


def stateful(name: str, thing: Any) -> Any:
    """`thing` itself if it has `state_dict` and `load_state_dict`, or a holder that has them."""
    if has_state(thing):
        return thing
    if isinstance(thing, _PLACES) or generators.is_generator(thing):
        return Holder(name, thing)
    raise BadInput(
        f"Expected state_dict and load_state_dict on the state {name!r}, or a tensor, an array, a "
        f"random generator, a list, a dict, a set or a deque. A {type(thing).__name__} cannot be "
        "restored in place. Keep a number in a dict, or in a Loop's variables."
    )


def as_given(thing: Any) -> Any:
    """The inverse of `stateful`."""
    return thing.thing if isinstance(thing, Holder) else thing


class Holder:
    """The script keeps its own reference to `thing`, so a restore changes that very object."""

    def __init__(self, name: str, thing: Any) -> None:
        self._name, self.thing = name, thing

    def state_dict(self) -> dict[str, Any]:
        thing = self.thing
        if generators.is_generator(thing):
            return {"value": generators.state_of(thing)}
        return {"value": thing.detach() if isinstance(thing, torch.Tensor) else pack(thing)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        thing, value = self.thing, state["value"]
        if generators.is_generator(thing):
            generators.set_state(thing, value)
        elif isinstance(thing, torch.Tensor | np.ndarray):
            self._fill(value)
        else:
            value = unpack(value, like=thing)
            thing.clear()
            if isinstance(thing, dict | set):
                thing.update(value)
            else:
                thing.extend(value)

    def _fill(self, value: Any) -> None:
        was, now = (f"{x.dtype} {tuple(x.shape)}" for x in (value, self.thing))
        if was != now:
            raise BadInput(f"The state {self._name!r} was {was} and is now {now}.")
        if isinstance(value, torch.Tensor):
            self.thing.detach().copy_(value)
        else:
            self.thing[...] = value


def pack(value: Any) -> Any:
    """`value` with what a checkpoint would forget: tensors' devices, and named tuples' classes."""
    if isinstance(value, torch.Tensor):
        trained = value.is_leaf and value.requires_grad
        if value.is_cpu and not trained:
            return value.detach()
        details = {"device": value.device.type, "trained": trained}
        return {_KIND: "tensor", "value": value.detach(), **details}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        home = type(value).__module__, type(value).__qualname__
        return {_KIND: "namedtuple", "value": list(map(pack, value)), "class": home}
    if isinstance(value, Mapping):
        return {key: pack(inner) for key, inner in value.items()}
    if isinstance(value, deque):
        return deque(map(pack, value), value.maxlen)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(pack, value))
    return value


def unpack(value: Any, like: Any = None) -> Any:
    """The inverse of `pack`. `like`, the present value, lends its parameters and types of dict."""
    if isinstance(value, dict) and value.get(_KIND) == "tensor":
        return _tensor(value, like)
    if isinstance(value, dict) and value.get(_KIND) == "namedtuple":
        return _named_tuple(*value["class"])._make(map(unpack, value["value"]))
    if isinstance(value, dict):
        like = like if isinstance(like, dict) else {}
        made = copy.copy(like)
        made.clear()
        for key, inner in value.items():
            made[key] = unpack(inner, like.get(key))
        return made
    if isinstance(value, deque):
        return deque(map(unpack, value), value.maxlen)
    if isinstance(value, list | tuple):
        alike = isinstance(like, list | tuple) and len(like) == len(value)
        return type(value)(map(unpack, value, like if alike else [None] * len(value)))
    return value


def _tensor(packed: Mapping[str, Any], like: Any) -> torch.Tensor:
    value: torch.Tensor = packed["value"]
    if not isinstance(like, torch.Tensor):
        here = getattr(torch, packed["device"]).is_available()
        value = value.to(packed["device"] if here else "cpu")
    elif like.requires_grad and like.is_leaf and like.shape == value.shape:
        like.detach().copy_(value)  # an optimizer may hold it
        return like
    else:
        value = value.to(like.device)
    return value.requires_grad_(packed["trained"])


def _named_tuple(module: str, name: str) -> Any:
    """Only a class that is already loaded is used, so that a checkpoint can never run code."""
    found = functools.reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part),
        name.split("."),
        sys.modules.get(module),
    )
    if not (isinstance(found, type) and issubclass(found, tuple) and hasattr(found, "_fields")):
        raise BadInput(
            f"The checkpoint holds named tuples of the class {module}.{name}, which is not there. "
            "Define it under that name, at the top of its module."
        )
    return found

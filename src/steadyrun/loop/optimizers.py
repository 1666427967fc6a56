"""A script's optimizers: those inside others, and a restore that keeps what they share."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from steadyrun.step.optimizers import load_exactly


def find(named: Mapping[str, Any]) -> dict[str, Optimizer]:
    """The optimizers among `named`, and those that they hold, as SAM holds `base_optimizer`."""
    found = {name: thing for name, thing in named.items() if isinstance(thing, Optimizer)}
    waiting = list(named.items())
    while waiting:
        owner, thing = waiting.pop(0)
        for name, inner in held_by(thing).items():
            if all(inner is not known for known in found.values()):
                found[f"{owner}.{name}"] = inner
                waiting.append((f"{owner}.{name}", inner))
    return found


def held_by(thing: object) -> dict[str, Optimizer]:
    attributes = getattr(thing, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, Optimizer)}


def restore(optimizers: Mapping[str, Optimizer], saved: Mapping[str, Any]) -> None:
    """torch makes new groups and a new state, which an inner optimizer would no longer share."""
    before = {
        name: (o.param_groups, list(o.param_groups), o.state) for name, o in optimizers.items()
    }
    for name, optimizer in optimizers.items():
        load_exactly(optimizer, saved[name])
    for name, optimizer in optimizers.items():
        listed, groups, state = before[name]
        pairs: Any = zip([state, *groups], [optimizer.state, *optimizer.param_groups], strict=True)
        for old, new in pairs:
            if old is not new:
                old.clear()
                old.update(new)
        if optimizer.param_groups is not listed:
            optimizer.param_groups = listed
        if optimizer.state is not state:
            optimizer.state = state

"""All that a script has named, and how that goes into a checkpoint and comes back."""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.loop import optimizers
from steadyrun.loop.rate import Rate
from steadyrun.proof.unsaved import hook_roots
from steadyrun.runtime import generators
from steadyrun.runtime.torch_private import local
from steadyrun.session.stateful import Holder, pack, stateful, unpack
from steadyrun.step.module import fit_buffers, flags_of, non_finite, set_flags
from steadyrun.step.optimizers import parameters_of
from steadyrun.step.state import has_state

Mark = dict[str, Any]


class Contents:
    """`state` is read again before each outermost loop, which may bring a new optimizer."""

    def __init__(
        self, state: Mapping[str, Any], hooks: Mapping[str, Callable[..., object]]
    ) -> None:
        self.variables, self.rate = SimpleNamespace(), Rate()
        self._state, self.hooks = state, hooks
        self._initial: dict[str, Any] = {}  # rates and variables, as the script first gave them
        self._told: set[str] = set()
        self.sort()

    def sort(self) -> None:
        self.named = named = dict(self._state)
        self.modules = {k: v for k, v in named.items() if isinstance(v, nn.Module)}
        self.optimizers = optimizers.find(named)
        self.generators = {k: v for k, v in named.items() if generators.is_generator(v)}
        rest = [name for name in named if name not in (*self.modules, *self.optimizers)]
        self._others = {name: stateful(name, named[name]) for name in rest}
        self._others |= {f"hook {k}": hook for k, hook in self.hooks.items() if has_state(hook)}
        self.rate.follow(self._innermost())
        for name, optimizer in self.optimizers.items():
            for option in ("lr", "momentum", "betas", "weight_decay"):
                for group in optimizer.param_groups[:1]:
                    value = group.get(f"initial_{option}", group.get(option))
                    if isinstance(value, int | float | tuple):
                        self._initial.setdefault(f"the {option} of {name}", value)
        tensors = self.trained().values()
        if any(map(nn.parameter.is_lazy, tensors)):
            raise BadInput("A model has lazy layers. Call it on a batch first, to give them sizes.")
        if any(local(tensor) is not tensor for tensor in tensors):
            raise BadInput('A Loop cannot save sharded tensors. Use Run, with parallel="fsdp".')
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))

    def declare(self, values: Mapping[str, Any]) -> SimpleNamespace:
        vars(self.variables).update(values)
        for name in values.keys() & self.settable().keys():
            self._initial.setdefault(f"the variable {name}", values[name])
        return self.variables

    def initial_values(self) -> dict[str, str]:
        """The rates and variables as the script gave them, by which runs are compared."""
        return {
            name.removeprefix("the ").removeprefix("variable "): str(value)
            for name, value in sorted(self._initial.items())
        }

    def settable(self) -> dict[str, Any]:
        """The variables that words can stand for. Safe to call from another thread."""
        present = dict(vars(self.variables))
        plain = (bool, int, float, str, np.bool_, np.integer, np.floating, type(None))
        return {name: value for name, value in present.items() if isinstance(value, plain)}

    def trained(self) -> dict[str, torch.Tensor]:
        """Every tensor that may have a gradient, under one name."""
        return dict({id(tensor): (name, tensor) for name, tensor in self._tensors()}.values())

    def saved(self) -> list[Any]:
        hooks = filter(has_state, hook_roots(self.hooks).values())
        return [*self.named.values(), *self.optimizers.values(), *hooks, self.variables]

    def non_finite(self) -> set[int]:
        return non_finite(t for t in self.trained().values() if t.is_floating_point())

    def mark(self) -> Mark:
        """What the lines between two loops need to do again what they did. It is cheap to take."""
        return {
            "global": generators.global_states(self.device),
            "named": {name: generators.state_of(g) for name, g in self.generators.items()},
            "variables": self.settable(),
        }

    def go_to(self, mark: Mark) -> None:
        generators.set_global_states(mark["global"])
        for name in mark["named"].keys() & self.generators.keys():
            generators.set_state(self.generators[name], mark["named"][name])
        vars(self.variables).update(mark["variables"])

    def state_dict(self) -> dict[str, Any]:
        """The weights are under "model" as in any run; of several modules, each behind its name."""
        weights: dict[str, Any] = {}
        modules = {}
        for name, module in self.modules.items():
            prefix, own = f"{name}." if len(self.modules) > 1 else "", module.state_dict()
            weights |= {prefix + key: value for key, value in own.items()}
            modules[name] = {"prefix": prefix, "keys": list(own), **flags_of(module)}
        return {
            "model": weights,
            "optimizer": {name: o.state_dict() for name, o in self.optimizers.items()},
            "gradients": {k: t.grad for k, t in self.trained().items() if t.grad is not None},
            "state": {name: pack_state(thing) for name, thing in self._others.items()},
            "variables": pack(vars(self.variables)),
            "generators": generators.global_states(self.device),
            "script": {"modules": modules, "rate": self.rate.scale, "initial": self._initial},
        }

    def load_state_dict(self, saved: Mapping[str, Any], leave: tuple[object, ...] = ()) -> None:
        """The objects in `leave` are right as they are."""
        script = saved["script"]
        self._compare({*script["modules"], *saved["optimizer"], *saved["state"]}, script["initial"])
        try:
            for name in self.modules.keys() & script["modules"].keys():
                _load_module(self.modules[name], saved["model"], script["modules"][name])
            known = {k: v for k, v in self.optimizers.items() if k in saved["optimizer"]}
            optimizers.restore(known, saved["optimizer"])
        except (RuntimeError, ValueError) as error:
            raise BadInput(
                f"The checkpoint does not fit the state: {error}\nBuild the models and optimizers "
                "as they were, with all their parameter groups, before the outermost loop."
            ) from error
        for name, thing in self._others.items():
            if name in saved["state"] and not any(thing is other for other in leave):
                load_state(thing, saved["state"][name])
        for name, tensor in self.trained().items():
            gradient = saved["gradients"].get(name)
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        vars(self.variables).update(unpack(saved["variables"], vars(self.variables)))
        self.rate.scale = script["rate"]
        self.rate.follow(self._innermost())
        generators.set_global_states(saved["generators"])

    def _innermost(self) -> list[torch.optim.Optimizer]:
        return [o for o in self.optimizers.values() if not optimizers.held_by(o)]

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Of a tensor's names the last counts, so the optimizers' numbers come first."""
        for name, optimizer in self.optimizers.items():
            yield from ((f"{name}.{i}", p) for i, p in enumerate(parameters_of(optimizer)))
        for name, thing in self.named.items():
            if isinstance(thing, nn.Module):
                yield from thing.named_parameters(name)
            elif isinstance(thing, torch.Tensor) and thing.is_leaf:
                yield name, thing
            elif isinstance(thing, list | dict):
                for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
                    if isinstance(item, torch.Tensor) and item.is_leaf and item.requires_grad:
                        yield f"{name}.{key}", item

    def _compare(self, saved: set[str], initial: Mapping[str, Any]) -> None:
        """Warn, once, of what this script gives differently from the one that was saved."""
        named = {*self.modules, *self.optimizers, *self._others}
        warnings = [
            f"The checkpoint has state for {n}, which this start lacks." for n in saved - named
        ]
        for name in named - saved:
            if not name.startswith("hook "):
                warnings.append(f"The checkpoint has no state for {name}, which starts afresh.")
        for name in initial.keys() & self._initial.keys():
            if repr(initial[name]) != repr(self._initial[name]):
                warnings.append(
                    f"The script now gives {self._initial[name]!r} for {name}, and gave "
                    f"{initial[name]!r}. The saved value stands. To change the rate or a variable "
                    "of this run, use `steadyrun send RUN set NAME=VALUE`."
                )
        for warning in sorted(set(warnings) - self._told):
            self._told.add(warning)
            console.warn(warning)


def pack_state(thing: Any) -> Any:
    return thing.state_dict() if isinstance(thing, Holder) else pack(thing.state_dict())


def load_state(thing: Any, saved: Any) -> None:
    thing.load_state_dict(saved if isinstance(thing, Holder) else unpack(saved, thing.state_dict()))


def _load_module(module: nn.Module, weights: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    state = module.state_dict()  # it carries the versions of the layers, which their loaders read
    state.clear()
    state.update({key: weights[saved["prefix"] + key] for key in saved["keys"]})
    fit_buffers(module, state)
    module.load_state_dict(state)
    set_flags(module, saved)

"""The user's optimizers, as one. They are touched only when a rate or decay has to change."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from steadyrun.base import console
from steadyrun.errors import BadInput, unknown
from steadyrun.runtime import torch_private
from steadyrun.runtime.torch_private import local

# These belong to the machine, so the running script's values win over a checkpoint's.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


class Optimizers:
    def __init__(self, given: Any, model: nn.Module) -> None:
        made = _make(given, model) if callable(given) else given
        self.named: dict[str, Optimizer] = (
            dict(made) if isinstance(made, Mapping) else {"main": made}
        )
        if not self.named or not all(isinstance(o, Optimizer) for o in self.named.values()):
            raise BadInput(
                f"The optimizer is a {type(made).__name__}. Expected a function of the model "
                "that returns a torch optimizer, or a dict of them. A scheduler goes in state=."
            )
        for optimizer in self.named.values():
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if closure and closure.default is closure.empty:
                kind = type(optimizer).__name__
                raise BadInput(f"{kind} needs a closure. Expected an optimizer that steps alone.")
        self.parameters = [p for group in self.groups for p in group["params"]]
        if not {id(p) for p in self.parameters} <= {id(p) for p in model.parameters()}:
            raise BadInput(
                "The optimizer holds tensors that are not parameters of the model, so they would "
                "not be saved. Make it from the model: optimizer=lambda model: ..."
            )
        self.choose(None)
        # Schedule-free optimizers train at one point, and have another for scoring.
        self.two_point: list[Any] = [
            o for o in self.named.values() if hasattr(o, "eval") and hasattr(o, "train")
        ]
        for two_point in self.two_point:
            two_point.train()
        # As torch's own schedulers do, so that an optimizer used twice keeps its first rate.
        rates = [g.setdefault("initial_lr", float(g.get("lr") or 0)) for g in self.groups]
        decays = [float(group.get("weight_decay") or 0) for group in self.groups]
        self._lead = next((index for index, rate in enumerate(rates) if rate), 0)
        self.own_lr, self.own_decay = float(rates[self._lead]), max(decays)
        self._steering: dict[str, Any] = {
            "lr": self.groups[self._lead].get("steered_lr", self.own_lr),
            "weight_decay": self.own_decay,
            "lr_ratios": [float(rate) / self.own_lr if self.own_lr else 1.0 for rate in rates],
            "weight_decay_ratios": [
                decay / self.own_decay if self.own_decay else float(_has_matrices(group))
                for decay, group in zip(decays, self.groups, strict=True)
            ],
        }

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.named.values() for group in optimizer.param_groups]

    @property
    def has_scheduler(self) -> bool:
        """Whether one of torch's was made for any of them, which leaves this mark."""
        return any(map(torch_private.has_scheduler, self.named.values()))

    def steer(self, lr: float, weight_decay: float) -> float:
        """Scale every group in proportion, and return the rate that the leading group has."""
        if len(groups := self.groups) != len(self._steering["lr_ratios"]):
            raise BadInput(
                "A parameter group was added during the run, which a resume could not rebuild. "
                "Give the optimizer all its groups at the start; frozen parameters are left alone."
            )
        if lr != self._steering["lr"]:
            groups[self._lead]["steered_lr"] = lr  # for another run that is given this optimizer
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if value != self._steering[name]:
                self._steering[name] = value
                for group, ratio in zip(groups, self._steering[f"{name}_ratios"], strict=True):
                    if isinstance(group.get(name), torch.Tensor):
                        group[name].fill_(value * ratio)
                    elif name in group:
                        group[name] = value * ratio
        actual = groups[self._lead].get("lr")
        return actual if isinstance(actual, float) else lr

    def choose(self, names: Collection[str] | None) -> None:
        """Name those that make the next steps, or None for all. Only their gradients count."""
        self._chosen = [o for name, o in self.named.items() if names is None or name in names]
        self.chosen_parameters = (
            self.parameters
            if names is None
            else [p for o in self._chosen for p in parameters_of(o)]
        )

    def check_choices(self, choices: Mapping[str, Collection[str] | None]) -> None:
        """`choices` has the `optimizers` of each task."""
        used = {name for names in choices.values() for name in names or self.named}
        for name in sorted(used - self.named.keys()):
            raise unknown("optimizer", name, self.named)
        for name in sorted(self.named.keys() - used):
            console.warn(f"No task names the optimizer {name!r}, so it never steps.")
        if min(len(choices), len(self.named)) > 1 and not any(choices.values()):
            console.warn(
                f"Every optimizer ({', '.join(self.named)}) steps on the loss of every task "
                f"({', '.join(choices)}). If each task has its own, as in a GAN, give "
                "Task(..., optimizers=[NAME]). Naming them all says that this is meant."
            )

    def step(self) -> None:
        for optimizer in self._chosen:
            optimizer.step()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Inside, the model holds the weights that the optimizers would have scored."""
        weights = [local(p).detach() for o in self.two_point for p in parameters_of(o)]
        raw = [weight.to("cpu", copy=True) for weight in weights]
        for optimizer in self.two_point:
            optimizer.eval()
        try:
            yield
        finally:
            for optimizer in self.two_point:
                optimizer.train()
            for weight, kept in zip(weights, raw, strict=True):  # the way back rounds
                weight.copy_(kept)

    def describe(self) -> list[str]:
        """What must not change between starts: one line for each group."""
        lines, ratios = [], iter(self._steering["lr_ratios"])
        for optimizer in self.named.values():
            for group in optimizer.param_groups:
                fixed = ("betas", "eps", "momentum", "nesterov", "amsgrad", "alpha", "maximize")
                options = [f"{k}={group[k]}" for k in fixed if group.get(k)]
                ratio = next(ratios)
                options += [] if ratio == 1 else [f"{ratio:.4g} of the rate"]
                lines.append(
                    f"{type(optimizer).__name__}({', '.join(options)}) "
                    f"on {len(group['params'])} tensors"
                )
        return lines

    def state_dict(self) -> dict[str, Any]:
        states = {name: optimizer.state_dict() for name, optimizer in self.named.items()}
        return {"of": states, "steering": self._steering}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steering = state["steering"]
        for optimizer, saved in zip(self.named.values(), state["of"].values(), strict=True):
            for group, now in zip(saved["param_groups"], optimizer.param_groups, strict=True):
                group.update({key: now[key] for key in _KERNEL_OPTIONS if key in now})
            load_exactly(optimizer, saved)


def load_exactly(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch casts every tensor to its parameter's type, which loses bits, so they are put back."""
    optimizer.load_state_dict(saved)
    for index, parameter in enumerate(parameters_of(optimizer)):
        loaded = optimizer.state.get(parameter, {})
        for key, value in saved.get("state", {}).get(index, {}).items():
            if isinstance(value, torch.Tensor) and isinstance(loaded.get(key), torch.Tensor):
                loaded[key] = value.to(loaded[key].device)


def _make(function: Callable[[nn.Module], Any], model: nn.Module) -> Any:
    try:
        return function(model)
    except TypeError as error:
        if "can only optimize Tensors" not in str(error) and "not iterable" not in str(error):
            raise
        raise BadInput(
            f"Cannot make the optimizer: {error}. Its function is given the model, as in "
            "optimizer=lambda model: torch.optim.AdamW(model.parameters())."
        ) from error


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """In the order in which its `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_matrices(group: Mapping[str, Any]) -> bool:
    return any(parameter.dim() > 1 for parameter in group["params"])

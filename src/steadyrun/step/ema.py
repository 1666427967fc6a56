"""An exponential moving average of the trained parameters."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from steadyrun.runtime import torch_private
from steadyrun.runtime.torch_private import local


class EMA:
    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, torch.Tensor] = {}  # empty while there is no average
        self._model = model

    def follow(self, decay: float | None) -> None:
        """Begin from the present weights, or end, as the setting says. Thawed layers join."""
        if not decay:
            self.tensors = {}
        else:
            self.tensors = self.tensors | {
                # In 16 bits the small steps of an average would round to nothing.
                name: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
                for name, p in self._model.named_parameters()
                if p.requires_grad and name not in self.tensors
            }

    def update(self, decay: float, step: int) -> None:
        averages, weights = self.pairs()
        weights = [weight.to(mean.dtype) for mean, weight in zip(averages, weights, strict=True)]
        torch_private.foreach_lerp_(averages, weights, 1 - warmed_up(decay, step))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the model holds the average. Enter this outside autocast, which caches casts."""
        averages, weights = self.pairs()
        raw = [weight.to("cpu", copy=True) for weight in weights]
        for weight, mean in zip(weights, averages, strict=True):
            weight.copy_(mean)
        try:
            yield
        finally:
            for weight, kept in zip(weights, raw, strict=True):
                weight.copy_(kept)

    def pairs(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """This rank's part of the averages, and of the weights that they follow."""
        parameters = dict(self._model.named_parameters())
        weights = [local(parameters[name]).detach() for name in self.tensors]
        return [local(mean) for mean in self.tensors.values()], weights


def warmed_up(decay: float, step: int) -> float:
    return min(decay, (1 + step) / (10 + step))

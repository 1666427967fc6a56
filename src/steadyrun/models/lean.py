"""Layers of peft and of the Llama family, on the kernels of `kernels/adapters.py`.

Each keeps its class as a parent, with its weights and names, and falls back on its own `forward`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun.models.kernels import adapters
from steadyrun.models.wrapper import Wrapper

_Forward = Callable[[Any, Tensor], Tensor | None]  # None leaves the work to the parent


def use_kernels(model: nn.Module, adapted_linear: type) -> None:
    """For a model that has just been given plain adapters, whose layers are of this class."""
    forwards: dict[type, _Forward] = {adapted_linear: _adapted}
    if isinstance(model, Wrapper) and model.is_llama:
        body = model.net.base_model
        forwards[type(body.norm)] = _norm
        if model.config.hidden_act in ("silu", "swish"):
            forwards[type(body.layers[0].mlp)] = _mlp
    subclasses = {kind: _subclass(kind, forward) for kind, forward in forwards.items()}
    for layer in model.modules():
        if type(layer) in subclasses:
            layer.__class__ = subclasses[type(layer)]


@functools.cache
def _subclass(parent: Any, quicker: _Forward) -> Any:
    def forward(layer: Any, inputs: Tensor, *more: Any, **named: Any) -> Any:
        outputs = quicker(layer, inputs) if not (more or named) and adapters.suits(inputs) else None
        return parent.forward(layer, inputs, *more, **named) if outputs is None else outputs

    return type(parent.__name__, (parent,), {"forward": forward})


def _adapted(layer: Any, inputs: Tensor) -> Tensor | None:
    if layer.merged or layer.disable_adapters:
        return None
    (name,) = layer.active_adapters
    down, up, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    outputs = layer.base_layer(inputs)
    return adapters.adapt(outputs, layer.lora_dropout[name](inputs), down, up, scale)


def _norm(layer: Any, inputs: Tensor) -> Tensor | None:
    if layer.weight.requires_grad or inputs.dtype != torch.float32:
        return None
    return adapters.rms_norm(inputs, layer.weight, layer.variance_epsilon)


def _mlp(layer: Any, inputs: Tensor) -> Tensor:
    outputs: Tensor = layer.down_proj(
        adapters.gated(layer.gate_proj(inputs), layer.up_proj(inputs))
    )
    return outputs

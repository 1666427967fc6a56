"""Adapters, and the frozen layers around them, with less to keep for the backward pass.

An adapter needs its inputs again for its gradient. Where those are a norm or a gate of tensors that
are kept anyway, they carry their origin, and the adapter keeps that in their place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from steadyrun.models.kernels.matmul import Function, is_eager_on_cpu, linear

_SMALLEST = 1 << 15  # inputs; below this the calls cost more than they save


def suits(inputs: Tensor) -> bool:
    return is_eager_on_cpu(inputs) and inputs.dtype.itemsize <= 4 and inputs.numel() >= _SMALLEST


def adapt(outputs: Tensor, inputs: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """`outputs + scale * inputs @ down.T @ up.T`, in the type of the outputs."""
    origin = getattr(inputs, "origin", None)
    down, up = down.to(outputs.dtype), up.to(outputs.dtype)
    rows: Tensor = _Adapter.apply(outputs.flatten(0, -2), inputs, down, up, scale, origin)
    return rows.view_as(outputs)


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Of inputs in fp32, with a weight that is frozen."""
    factors = inputs.detach().square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return _with_origin(_Norm, inputs, factors, weight)


def gated(gates: Tensor, values: Tensor) -> Tensor:
    """`silu(gates) * values`."""
    return _with_origin(_Gate, gates, values)


def _with_origin(function: Any, *parts: Tensor) -> Tensor:
    result: Any = function.apply(*parts)
    result.origin = function.make, [part.detach() for part in parts]
    return result  # type: ignore[no-any-return]


class _Adapter(Function):
    """Each product is laid out as the libraries like it. The other way takes five times as long."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        inputs: Tensor,
        down: Tensor,
        up: Tensor,
        scale: float,
        origin: tuple[Callable[..., Tensor], list[Tensor]] | None,
    ) -> Tensor:
        ctx.make, parts = origin or (Tensor.detach, [inputs])
        ctx.scale, ctx.shape = scale, inputs.shape
        low = linear(inputs.flatten(0, -2).to(down.dtype), down).mul_(scale)
        ctx.save_for_backward(down, up, low, *parts)
        return torch.addmm(outputs, low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        down, up, low, *parts = ctx.saved_tensors
        inputs = ctx.make(*parts).flatten(0, -2).to(grad.dtype)
        for_low = linear(grad, up.T.contiguous()).mul_(ctx.scale)
        for_inputs = (for_low @ down).view(ctx.shape) if ctx.needs_input_grad[1] else None
        return grad, for_inputs, for_low.T @ inputs, (low.T @ grad).T.contiguous(), None, None


class _Remade(Function):
    """Keeps its parts, from which `make` gives the result again."""

    make: Callable[..., Tensor]

    @classmethod
    def forward(cls, ctx: Any, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        return cls.make(*parts)


class _Norm(_Remade):
    @staticmethod
    def make(inputs: Tensor, factors: Tensor, weight: Tensor) -> Tensor:
        return (inputs * factors).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        inputs, factors, weight = ctx.saved_tensors
        grad = grad * weight
        along = (grad * inputs).mean(-1, keepdim=True).mul_(factors.square())
        return grad.addcmul_(inputs, along, value=-1).mul_(factors), None, None


class _Gate(_Remade):
    @staticmethod
    def make(gates: Tensor, values: Tensor) -> Tensor:
        return F.silu(gates).mul_(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gates, values = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * values, gates), _Gate.make(gates, grad)

"""The matrix products of training, by the library that suits this CPU.

The choice comes from the CPU's features and never from a clock, because it decides the rounding
of the weights. On every other device and precision these are torch's own products.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadyrun.base import processor
from steadyrun.errors import unknown
from steadyrun.runtime import torch_private

_KERNELS = ("onednn", "plain")
_SMALLEST = 1 << 22  # multiply-adds; below this oneDNN's set-up costs more than it saves


@functools.cache
def training_kernel() -> str:
    """The library for fp32 products on the CPU: "onednn", or "plain" for torch's default.

    The default, MKL, leaves AVX-512 unused on AMD processors, which halves its speed there.
    The variable STEADYRUN_KERNEL overrides the choice.
    """
    if wanted := os.environ.get("STEADYRUN_KERNEL"):
        if wanted not in _KERNELS:
            raise unknown("STEADYRUN_KERNEL", wanted, _KERNELS)
        suits = wanted == "onednn"
    else:
        suits = torch.backends.cpu.get_cpu_capability() == "AVX512" and processor.is_amd()
    return "onednn" if suits and has_onednn() else "plain"


def is_eager_on_cpu(tensor: Tensor) -> bool:
    """Where our own kernels serve. The compiler is given torch's, which it can fuse."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def has_onednn() -> bool:
    return torch_private.onednn_linear() is not None


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by oneDNN, without a gradient. The operator is private to torch."""
    result: Tensor = torch_private.onednn_linear()(inputs, weight, bias, "none", [], "")
    return result


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the training kernel."""
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    result: Tensor = _OneDNNLinear.apply(inputs, weight, bias)
    return result


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Function(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]  # torch leaves it untyped


class _OneDNNLinear(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        # The operator takes a matrix by rows or by columns; other strides make it crawl.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return _onednn_linear(inputs, dense, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            linear(grad, weight.T) if for_inputs else None,
            linear(rows.T, inputs.reshape(len(rows), -1).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        is_eager_on_cpu(inputs)
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() * len(weight) >= _SMALLEST
        and not torch.is_autocast_enabled("cpu")
        and training_kernel() == "onednn"
    )

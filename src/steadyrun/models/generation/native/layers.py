"""Matrices that no longer change, in fp32, 16 bits or int8, and the layers that hold them."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from steadyrun.models import frozen
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.native import structs
from steadyrun.models.generation.native.library import LIBRARY
from steadyrun.models.kernels import matmul

FEW_ROWS = 16  # of inputs; beyond this many, torch's matrix products are quicker

_SMALLEST_LAYER = 1 << 16  # weights; a smaller one stays in the CPU's cache, and is left alone
_SMALLEST_MODEL = 1 << 19  # weights; a smaller one is not worth starting the compiler for
_LEAST_SCALE = 1e-12  # for a row or a column of zeros
_PLAIN_LAYERS = (nn.Linear, matmul.Linear, frozen.NarrowLinear, frozen.NarrowHead)
_DTYPES = {
    torch.float32: structs.FP32,
    torch.bfloat16: structs.BF16,
    torch.float16: structs.FP16,
    torch.int8: structs.INT8,
}


def accelerate(model: LanguageModel, *, int8: bool) -> None:
    """Make a model on the CPU, whose activations are fp32, generate with compiled code.

    It can no longer be trained. STEADYRUN_KERNEL=plain keeps to torch's own operators.
    """
    is_wanted = os.environ.get("STEADYRUN_KERNEL") != "plain"
    model.is_compiled = is_wanted and frozen.count_weights(model) >= _SMALLEST_MODEL
    if model.is_compiled:
        LIBRARY.is_ready()  # so that the compiler starts now, if it must
    if model.is_compiled or int8:
        _fix_layers(model, int8=int8)


def quantize(model: LanguageModel) -> None:
    """Round the weights as `accelerate` does, and leave the products to torch."""
    _fix_layers(model, int8=True)


@dataclass(frozen=True)
class Matrix:
    """A linear function. In int8 a weight is `level * row scale * column scale + column mean`."""

    stored: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    column_means: Tensor | None = None
    is_compiled: bool = False

    @classmethod
    def of(cls, layer: nn.Module) -> "Matrix | None":
        """None for a layer that is more than a matrix, such as one with an adapter."""
        if isinstance(layer, FixedLinear):
            return layer.matrix
        parts = dict(layer.named_parameters(recurse=False))
        stored, bias = parts.get("weight"), parts.get("bias")
        if type(layer) not in _PLAIN_LAYERS or stored is None or stored.dtype not in _DTYPES:
            return None
        return cls(stored.detach().contiguous(), None if bias is None else bias.detach().float())

    def quantized(self) -> Self:
        """The columns are given one mean and spread, and then each row's largest weight is 127.

        A few inputs of a transformer are huge, and their columns differ from the rest. Scaling a
        column by its largest weight would round just those most coarsely.
        """
        means = self.stored.mean(0, dtype=torch.float32)
        rest = self.stored - means
        columns = rest.square().mean(0).sqrt_().clamp_(min=_LEAST_SCALE)
        rest /= columns
        rows = (torch.maximum(rest.amax(1), -rest.amin(1)) / 127).clamp_(min=_LEAST_SCALE)
        levels = rest.div_(rows[:, None]).round_().to(torch.int8)
        return replace(
            self, stored=levels, row_scales=rows, column_scales=columns, column_means=means
        )

    def widened(self) -> Tensor:
        if self.row_scales is None or self.column_scales is None or self.column_means is None:
            return self.stored.float()
        return (self.stored * self.row_scales[:, None]) * self.column_scales + self.column_means

    def rows(self, chosen: slice) -> Self:
        bias, scales = (None if t is None else t[chosen] for t in (self.bias, self.row_scales))
        return replace(self, stored=self.stored[chosen], bias=bias, row_scales=scales)

    @property
    def fits_vectors(self) -> bool:
        return self.stored.shape[1] % structs.LANES == 0

    def struct(self) -> structs.Matrix:
        parts = (self.stored, self.bias, self.row_scales, self.column_scales, self.column_means)
        return structs.Matrix(*self.stored.shape, _DTYPES[self.stored.dtype], *map(address, parts))

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.is_compiled and self._suits_kernel(inputs) and LIBRARY.is_ready():
            return self._compiled_product(inputs.contiguous())
        if self.row_scales is None or self.column_scales is None or self.column_means is None:
            return frozen.linear(inputs, self.stored, self.bias)
        outputs = frozen.linear(inputs * self.column_scales, self.stored).mul_(self.row_scales)
        outputs += (inputs @ self.column_means)[..., None]
        return outputs if self.bias is None else outputs.add_(self.bias)

    def _suits_kernel(self, inputs: Tensor) -> bool:
        width = self.stored.shape[1]
        is_few = inputs.shape[-1] == width and 0 < inputs.numel() <= FEW_ROWS * width
        is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not inputs.requires_grad
        return is_few and is_plain and self.fits_vectors

    def _compiled_product(self, inputs: Tensor) -> Tensor:
        count = inputs.numel() // inputs.shape[-1]
        outputs = inputs.new_empty(*inputs.shape[:-1], len(self.stored))
        team, scratch = LIBRARY.team(inputs.numel() + FEW_ROWS)
        job = structs.Product(team, self.struct(), count, inputs.data_ptr(), outputs.data_ptr())
        LIBRARY.run("product", job, scratch)
        return outputs


class FixedLinear(nn.Module):
    """Serves models that cannot run in one call too: only their products are then compiled."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__()
        self.matrix, self.bias = matrix, matrix.bias
        self.out_features, self.in_features = matrix.stored.shape

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's matrix themselves."""
        return self.matrix.widened()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.matrix(inputs)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _fix_layers(model: LanguageModel, *, int8: bool) -> None:
    def fixed(matrix: Matrix) -> Matrix:
        return replace(matrix.quantized() if int8 else matrix, is_compiled=model.is_compiled)

    head = model.head if model.has_plain_head else None
    if head is not None and head.numel() >= _SMALLEST_LAYER:
        model.head_product = fixed(Matrix(head.detach().contiguous()))
    for name in [name for name, _ in model.named_modules()]:  # no layer is held once replaced
        layer: Any = model.get_submodule(name)
        if any(weight is head for weight in layer.parameters(recurse=False)):
            continue
        matrix = Matrix.of(layer)
        if matrix and matrix.stored.numel() >= _SMALLEST_LAYER:
            model.set_submodule(name, FixedLinear(fixed(matrix)).train(layer.training))

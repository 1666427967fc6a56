"""Frozen matrices that are held in 16 or 4 bits, and widened one layer at a time.

The widened matrix is made again for the backward pass, and never kept. Activations and products
have the type that they would have had, so a base that is exact in 16 bits gives the same results.
The 4-bit numbers are bitsandbytes' NF4, as in QLoRA (Dettmers et al. 2023).
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun.base.console import errors_only
from steadyrun.errors import require
from steadyrun.models.kernels import matmul
from steadyrun.runtime import deferred
from steadyrun.runtime.torch_private import local

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_BLOCK = 64  # 4-bit weights that share one scale
# A CPU widens this many weights at a time: they stay in its cache, and their memory is used again.
_PART = 1 << 19


def narrow(model: Any, dtype: str) -> None:
    """Hold the frozen linear layers and tables of a language model in `dtype`.

    Under nf4 the tables and the output layer are in bf16.
    """
    if dtype == "fp32":
        return
    layers = [m for name, m in model.named_modules() if _is_plain(m) and "lora_" not in name]
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    known, head = Counter(layer.weight for layer in layers), model.head
    for layer in layers:
        weight = layer.weight
        if weight.requires_grad or uses[weight] != known[weight]:
            continue  # a layer of an unknown kind shares it
        is_alone = isinstance(layer, nn.Linear) and uses[weight] == 1 and weight is not head
        if dtype == "nf4" and is_alone and weight.numel() % _BLOCK == 0:
            _quantise(layer)
        else:
            deferred.retype(weight, DTYPES.get(dtype, torch.bfloat16))
        if isinstance(layer, nn.Embedding):
            layer.__class__ = NarrowEmbedding
        else:
            is_head = weight is head and model.has_plain_head
            layer.__class__ = NarrowHead if is_head else NarrowLinear


def widen(model: nn.Module, dtype: torch.dtype = torch.float32, *, nf4_too: bool = True) -> None:
    """Make ordinary layers of the narrow ones."""
    for layer in model.modules():
        if not isinstance(layer, NarrowHead | NarrowEmbedding):
            continue
        if not hasattr(layer, "scales"):
            deferred.retype(_stored(layer), dtype)
        elif nf4_too:
            layer.register_parameter("weight", nn.Parameter(layer.weight.to(dtype), False))
            del layer.scales
        else:
            continue
        plain: Any = nn.Embedding if isinstance(layer, nn.Embedding) else matmul.Linear
        layer.__class__ = plain


def is_narrow(model: nn.Module) -> bool:
    return any(isinstance(layer, NarrowHead | NarrowEmbedding) for layer in model.modules())


def count_weights(model: nn.Module) -> int:
    """The model's parameters, however they are held."""
    packed = (p for name, p in model.named_parameters() if not name.endswith(".scales"))
    return sum(p.numel() * (2 if p.dtype == torch.uint8 else 1) for p in packed)


def linear(
    inputs: Tensor, stored: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """`F.linear` in the type of the inputs or of autocast, whatever the frozen matrix's type."""
    if torch.is_autocast_enabled(device := inputs.device.type):
        inputs = inputs.to(torch.get_autocast_dtype(device))
    if stored.dtype == inputs.dtype or stored.requires_grad:
        return matmul.linear(inputs, stored, bias)
    result: Tensor = _WidenedProduct.apply(inputs, stored, bias, scales)
    return result


class NarrowEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class NarrowHead(nn.Linear):
    """An output layer, whose `weight` the fused loss widens by itself."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, _stored(self), self.bias, getattr(self, "scales", None))


class NarrowLinear(NarrowHead):
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Some models read a layer's matrix themselves, or round their states to its type."""
        stored, scales = _stored(self), getattr(self, "scales", None)
        if local(stored) is not stored:  # fsdp looks its shards up by name
            return stored
        return _widened(stored, scales, self.in_features, torch.float32)


class _WidenedProduct(matmul.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, stored: Tensor, bias: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(stored, scales)
        ctx.width = inputs.shape[-1]
        parts = _parts(stored, scales, ctx.width, inputs.dtype)
        products = [matmul.linear(inputs, part) for part in parts]
        outputs = torch.cat(products, dim=-1) if len(products) > 1 else products[0]
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stored, scales = ctx.saved_tensors
        total, start = None, 0
        for part in _parts(stored, scales, ctx.width, grad.dtype):
            product = matmul.linear(grad[..., start : start + len(part)].contiguous(), part.T)
            total = product if total is None else total.add_(product)
            start += len(part)
        for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return total, None, for_bias, None


def _parts(
    stored: Tensor, scales: Tensor | None, width: int, dtype: torch.dtype
) -> Iterator[Tensor]:
    """The widened matrix, some rows at a time. In 16 bits a sum of parts would lose digits."""
    size = len(stored)
    if stored.is_cpu and dtype == torch.float32:
        rows = _BLOCK * max(_PART // width // _BLOCK, 1)
        size = rows if scales is None else rows * width // _BLOCK
    for start in range(0, len(stored), size):
        span = slice(start, start + size)
        yield _widened(stored[span], None if scales is None else scales[span], width, dtype)


def _is_plain(layer: nn.Module) -> bool:
    if type(layer) is nn.Embedding:
        return layer.max_norm is None
    return type(layer) in (nn.Linear, matmul.Linear)


def _stored(layer: nn.Module) -> Tensor:
    stored: Any = nn.Module.__getattr__(layer, "weight")  # past the property
    return stored  # type: ignore[no-any-return]


def _quantise(layer: Any) -> None:
    """A row of `weight` is a block of 4-bit numbers, and `scales` has one for each."""
    weight, blocks = layer.weight, layer.weight.numel() // _BLOCK
    layer.weight = nn.Parameter(torch.empty(blocks, _BLOCK // 2, dtype=torch.uint8), False)
    layer.scales = nn.Parameter(torch.empty(blocks), False)
    if deferred.is_deferred(weight) and not deferred.source(weight):
        deferred.defer(layer.weight, None)
        deferred.defer(layer.scales, None)
        return
    exact = deferred.values(weight).contiguous()
    packed, state = _bitsandbytes().quantize_4bit(exact, blocksize=_BLOCK, quant_type="nf4")
    layer.weight.copy_(packed.view(blocks, -1))
    layer.scales.copy_(state.absmax)


def _widened(stored: Tensor, scales: Tensor | None, width: int, dtype: torch.dtype) -> Tensor:
    if scales is None:
        return stored.to(dtype)
    bnb, shape = _bitsandbytes(), (2 * stored.numel() // width, width)
    state = bnb.QuantState(scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    weight: Tensor = bnb.dequantize_4bit(stored.view(-1, 1), state)
    return weight


@functools.cache
def _bitsandbytes() -> Any:
    with errors_only("bitsandbytes"):  # it warns of optional kernels that are never used here
        return require("bitsandbytes.functional", "nf4")

"""Linear layers for generating on the CPU, in fp32 or with int8 weights.

One token's product is a weighted sum of the rows of a matrix, and its speed is that of reading
them. That sum is what `embedding_bag` computes, and unlike the BLAS libraries it does so as fast
as memory allows. The outputs are cut into tiles, one bag each, which the threads share.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels import matmul
from steadyrun.runtime import torch_private

_VECTORS = torch.backends.cpu.get_cpu_capability()
_TILE = 192 if _VECTORS == "AVX512" else 96  # outputs; their running sums fill twelve registers
_SMALLEST = 1 << 17  # weights; a smaller layer stays in the cache, and is left alone
_FEW_ROWS = 12  # beyond this many, a matrix product is quicker than bags


def tile(model: LanguageModel, *, int8: bool) -> None:
    """Replace the large linear layers of an fp32 model on the CPU. It can no longer be trained."""
    if not int8 and _VECTORS not in ("AVX2", "AVX512"):
        return  # torch has its fast bags on x86
    kind = Int8Linear if int8 else TiledLinear
    head = model.head if model.has_plain_head else None
    if head is not None and head.numel() >= _SMALLEST:
        model.head_product = kind(head, None).forward
    for name in [name for name, _ in model.named_modules()]:  # no layer is held once replaced
        layer: Any = model.get_submodule(name)
        is_plain = type(layer) in (nn.Linear, matmul.Linear)
        if is_plain and layer.weight is not head and layer.weight.numel() >= _SMALLEST:
            model.set_submodule(name, kind(layer.weight, layer.bias))


class TiledLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach()
        parts = weight.detach().split(_TILE)
        first = self._pack(weight.new_zeros(self.in_features, _TILE))
        self._tiles = first.new_empty(len(parts), *first.shape)
        for packed, part in zip(self._tiles, parts, strict=True):
            packed.copy_(self._pack(F.pad(part, (0, 0, 0, _TILE - len(part))).T))
        self._table = self._tiles.flatten(0, 1)

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's matrix themselves."""
        return torch.cat([self._unpack(packed).T for packed in self._tiles])[: self.out_features]

    def forward(self, inputs: Tensor) -> Tensor:
        count, width = len(self._tiles), self.in_features
        rows = inputs.numel() // width
        if 0 < rows <= _FEW_ROWS and self._has_bags():
            factors = inputs.expand(count, *inputs.shape).reshape(-1)
            outputs = self._sum_bags(*_bags(count, rows, width), factors)
            if rows > 1:
                outputs = outputs.view(count, rows, _TILE).transpose(0, 1)
        else:
            inputs = inputs.contiguous()
            products = [matmul.linear(inputs, self._unpack(packed).T) for packed in self._tiles]
            outputs = torch.cat(products, dim=-1)
        outputs = outputs.reshape(*inputs.shape[:-1], count * _TILE)
        if self.out_features % _TILE:
            outputs = outputs[..., : self.out_features].contiguous()
        return outputs if self.bias is None else outputs.add_(self.bias)

    def _pack(self, tile: Tensor) -> Tensor:
        return tile

    def _unpack(self, packed: Tensor) -> Tensor:
        return packed

    def _has_bags(self) -> bool:
        return True

    def _sum_bags(self, indices: Tensor, offsets: Tensor, factors: Tensor) -> Tensor:
        return torch.embedding_bag(self._table, indices, offsets, False, 0, False, factors)[0]


class Int8Linear(TiledLinear):
    """Each row of a tile is a byte a weight, then its own step and minimum. Inputs stay fp32."""

    def _pack(self, tile: Tensor) -> Tensor:
        low, high = tile.amin(-1, keepdim=True), tile.amax(-1, keepdim=True)
        step = ((high - low) / 255).clamp(min=torch.finfo().tiny)
        levels = (tile - low).div_(step).round_().to(torch.uint8)
        return torch.cat([levels, torch.cat([step, low], dim=-1).view(torch.uint8)], dim=-1)

    def _unpack(self, packed: Tensor) -> Tensor:
        step, low = packed[:, _TILE:].view(torch.float32).split(1, dim=-1)
        return packed[:, :_TILE].float().mul_(step).add_(low)

    def _has_bags(self) -> bool:
        return torch_private.int8_embedding_bag() is not None

    def _sum_bags(self, indices: Tensor, offsets: Tensor, factors: Tensor) -> Tensor:
        operator = torch_private.int8_embedding_bag()
        sums: Tensor = operator(self._table, indices, offsets, False, 0, False, factors)
        return sums


@functools.lru_cache(maxsize=32)
def _bags(tiles: int, rows: int, width: int) -> tuple[Tensor, Tensor]:
    """One bag for each tile and row. A tile's bags are neighbours, so that it is read once."""
    indices = torch.arange(tiles * width, dtype=torch.int32).view(tiles, 1, width)
    offsets = torch.arange(tiles * rows, dtype=torch.int32) * width
    return indices.expand(tiles, rows, width).flatten(), offsets

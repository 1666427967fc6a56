"""Dropout, and attention with dropout, both of which torch is slow at on the CPU.

There it draws a mask one number at a time on one thread, and with dropout its attention leaves
the fused kernel for one that keeps three whole matrices of scores for each head.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from steadyrun.models.kernels.matmul import Function, is_eager_on_cpu

_LEVELS = 1 << 16  # a rate is rounded to a multiple of 1 / _LEVELS
_QUERIES = 128  # in a block


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    if not is_eager_on_cpu(x):
        return F.dropout(x, rate)
    result: Tensor = _Dropout.apply(x, rate, _draw_seed())
    return result


def causal_attention(
    queries: Tensor, keys: Tensor, values: Tensor, rate: float, scale: float
) -> Tensor:
    """Each tensor is [batch, heads, length, head width]. With no dropout, heads may share keys."""
    if rate == 0 or not is_eager_on_cpu(queries):
        shares = keys.shape[1] < queries.shape[1]
        return F.scaled_dot_product_attention(
            queries, keys, values, dropout_p=rate, is_causal=True, scale=scale, enable_gqa=shares
        )
    exact = torch.promote_types(queries.dtype, torch.float32)
    parts = (part.flatten(0, 1).to(exact) for part in (queries * scale, keys, values))
    with torch.autocast("cpu", enabled=False):
        mixed: Tensor = _Attention.apply(*parts, rate, _draw_seed())
    return mixed.view_as(values).to(values.dtype)


def _draw_seed() -> int:
    """From torch's generator, so that seeding and recomputation work as with torch's dropout."""
    return int(torch.randint(2**62, ()))


class _Masks:
    """Masks that the backward pass draws again from their seed, which is cheaper than storing."""

    def __init__(self, rate: float, seed: int) -> None:
        self._bits = np.random.SFC64(seed)
        self._dropped = min(round(rate * _LEVELS), _LEVELS - 1)
        self.gain = _LEVELS / (_LEVELS - self._dropped)

    def like(self, x: Tensor) -> Tensor:
        """Ones to keep and zeros to drop."""
        levels = self._bits.random_raw(math.ceil(x.numel() / 4)).view(np.uint16)[: x.numel()]
        kept = (levels >= self._dropped).view(np.uint8)
        return torch.from_numpy(kept).view(x.shape).to(x.dtype)


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.draw = rate, seed
        masks = _Masks(rate, seed)
        return masks.like(x).mul_(x).mul_(masks.gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.draw), None, None


class _Attention(Function):
    """A block of queries at a time, against the keys up to it. No scores are kept."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, rate: float, seed: int
    ) -> Tensor:
        masks = _Masks(rate, seed)
        mixed = torch.empty_like(values)
        for rows, past, weights in _blocks(queries, keys):
            mixed[rows] = weights.mul_(masks.like(weights)) @ values[past]
        ctx.draw = rate, seed
        ctx.save_for_backward(queries, keys, values, mixed.mul_(masks.gain))
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, mixed = ctx.saved_tensors
        masks = _Masks(*ctx.draw)
        for_queries, for_keys, for_values = map(torch.zeros_like, (queries, keys, values))
        means = (grad * mixed).sum(-1, keepdim=True)  # what softmax takes off each row's gradient
        grad = grad * masks.gain
        with torch.autocast("cpu", enabled=False):
            for rows, past, weights in _blocks(queries, keys):
                kept = masks.like(weights).mul_(weights)
                for_values[past] += kept.mT @ grad[rows]
                for_scores = (grad[rows] @ values[past].mT).mul_(kept)
                for_scores.addcmul_(weights, means[rows], value=-1)
                for_queries[rows] = for_scores @ keys[past]
                for_keys[past] += for_scores.mT @ queries[rows]
        return for_queries, for_keys, for_values, None, None


def _blocks(queries: Tensor, keys: Tensor) -> Iterator[tuple[Any, Any, Tensor]]:
    """For each block: the index of its queries, that of its keys, and its attention weights."""
    future = queries.new_full((_QUERIES, _QUERIES), -math.inf).triu(1)
    for start in range(0, queries.shape[1], _QUERIES):
        rows, past = np.s_[:, start : start + _QUERIES], np.s_[:, : start + _QUERIES]
        scores = queries[rows] @ keys[past].mT
        count = scores.shape[1]
        scores[..., start:] += future[:count, :count]
        yield rows, past, scores.softmax(-1)

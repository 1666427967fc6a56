"""The output layer and the cross-entropy together, a chunk of tokens at a time.

The logits are by far the largest tensor of a training step. Their gradient is known as soon as
they are, so each chunk is turned into gradients for the hidden states and the head, and dropped.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from steadyrun.models.kernels.matmul import Function, linear

IGNORED = -100
_CPU_LOGITS = 1 << 25  # in a chunk
_ACCELERATOR_LOGITS = 1 << 27
# On the CPU the vocabulary is cut into parts too: small blocks of memory stay in the cache and
# are used again, where a large one comes fresh from the system, a page fault at a time.
_CPU_PART = 2048


def cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The mean loss of the logits `hidden @ head.T` over the targets that count; 0 if none does."""
    loss: Tensor = _CrossEntropy.apply(
        hidden.flatten(0, -2),
        head,
        targets.flatten(),
        _dtype(hidden, head),
        torch.is_grad_enabled(),
    )
    return loss


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """As `cross_entropy`, with one loss for each row of `hidden`."""
    losses: Tensor = _TokenLosses.apply(
        hidden, head, targets, _dtype(hidden, head), torch.is_grad_enabled()
    )
    return losses


def _dtype(hidden: Tensor, head: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(device := head.device.type):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(hidden.dtype, head.dtype)


def tied_lookup(tokens: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' rows of `matrix`, and the matrix itself to give to `cross_entropy` as its head.

    The rows' gradients are added into the head's, so that a second matrix, nearly all zeros, is
    never built. For the CPU, where the order of those additions is fixed.
    """
    both: tuple[Tensor, Tensor] = _TiedLookup.apply(tokens, matrix)
    return both


class _TiedLookup(Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, matrix), matrix.view_as(matrix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, for_rows: Tensor, for_head: Tensor) -> tuple[None, Tensor]:
        (tokens,) = ctx.saved_tensors
        return None, for_head.index_add_(0, tokens.flatten(), for_rows.flatten(0, -2))


class _CrossEntropy(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype, learning: bool
    ) -> Tensor:
        ctx.dtype, ctx.needs = dtype, [learning and need for need in ctx.needs_input_grad[:2]]
        ctx.count = (targets != IGNORED).sum().clamp(min=1)
        ctx.sums = _Sums(hidden, head, targets, dtype, ctx.needs)
        ctx.save_for_backward(hidden, head, targets)
        mean: Tensor = ctx.sums.loss / ctx.count
        return mean

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The sums are given away, to save a copy; a second backward pass makes them again.
        hidden, head, targets = ctx.saved_tensors
        sums, ctx.sums = ctx.sums or _Sums(hidden, head, targets, ctx.dtype, ctx.needs), None
        # Only now, in fp32, come the division and fp16's loss scale, so nothing underflowed.
        scale = grad / ctx.count
        grads = [None if g is None else g.mul_(scale) for g in (sums.for_hidden, sums.for_head)]
        return *grads, None, None, None


class _TokenLosses(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype, learning: bool
    ) -> Tensor:
        sums = _Sums(hidden, head, targets, dtype, [learning and ctx.needs_input_grad[0], False])
        ctx.dtype = dtype
        ctx.save_for_backward(hidden, head, targets, sums.for_hidden)
        return sums.each

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, for_hidden = ctx.saved_tensors
        for_head = None
        if ctx.needs_input_grad[1]:  # it mixes the rows, so it had to wait for their weights
            for_head = _Sums(hidden, head, targets, ctx.dtype, [False, True], grad).for_head
        return (
            None if for_hidden is None else for_hidden * grad[:, None],
            for_head,
            None,
            None,
            None,
        )


class _Sums:
    """The loss summed over the tokens, and those of its two gradients that are needed.

    `weights` multiply each token's part in the gradient of the head.
    """

    def __init__(
        self,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        needs: list[bool],
        weights: Tensor | None = None,
    ) -> None:
        self._weights = weights
        exact = torch.promote_types(dtype, torch.float32)
        self.loss = hidden.new_zeros((), dtype=exact)
        self.each = hidden.new_zeros(len(hidden), dtype=exact)
        self.for_hidden = torch.zeros_like(hidden, dtype=exact) if needs[0] else None
        self.for_head = torch.zeros_like(head, dtype=exact) if needs[1] else None
        most = _CPU_LOGITS if hidden.is_cpu else _ACCELERATOR_LOGITS
        chunks = max(1, math.ceil(len(hidden) * len(head) / most))
        size = max(1, math.ceil(len(hidden) / chunks))
        with torch.autocast(hidden.device.type, enabled=False):
            if dtype != exact:
                # A shift of all logits is free. GPT-2's lie near -100, where 16 bits are coarse.
                mean = head.mean(0, dtype=exact)
                head = torch.sub(head, mean, out=torch.empty_like(head, dtype=dtype))
            parts = head.split(_CPU_PART if hidden.is_cpu else len(head))
            for start in range(0, len(hidden), size):
                rows = slice(start, start + size)
                self._add(rows, hidden[rows].to(dtype), parts, targets[rows, None])

    def _add(self, rows: slice, hidden: Tensor, parts: Sequence[Tensor], targets: Tensor) -> None:
        spans = [slice(n * len(parts[0]), (n + 1) * len(parts[0])) for n in range(len(parts))]
        places = [_find(targets, s.start, len(part)) for s, part in zip(spans, parts, strict=True)]
        scores = [linear(hidden, part.to(hidden.dtype)).to(self.loss.dtype) for part in parts]
        top = torch.stack([part.amax(-1, keepdim=True) for part in scores]).amax(0)
        picked, total = torch.zeros_like(top), torch.zeros_like(top)
        for score, (column, is_here) in zip(scores, places, strict=True):
            picked += score.sub_(top).gather(-1, column) * is_here
            total += score.exp_().sum(-1, keepdim=True)
        counts = targets != IGNORED
        losses = (total.log() - picked) * counts
        self.each[rows] = losses[:, 0]
        self.loss += losses.sum()
        if self.for_hidden is None and self.for_head is None:
            return

        share = counts / total
        if self._weights is not None:
            hidden = (hidden * self._weights[rows, None]).to(hidden.dtype)
        shrink = None
        if hidden.dtype == torch.float16:  # so that the sum over the tokens cannot overflow
            shrink = (hidden.abs().sum(0, dtype=torch.float32) / 2**15).clamp(min=1)
            hidden = (hidden / shrink).half()
        for span, part, score, (column, is_here) in zip(spans, parts, scores, places, strict=True):
            errors = score.mul_(share)
            errors.scatter_(-1, column, errors.gather(-1, column) - is_here.to(errors.dtype))
            errors = errors.to(hidden.dtype)
            if self.for_hidden is not None:
                self.for_hidden[rows] += linear(errors, part.to(hidden.dtype).T)
            if self.for_head is not None:
                summed = linear(errors.T, hidden.T)
                self.for_head[span] += summed if shrink is None else summed * shrink


def _find(targets: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a part of the vocabulary, and whether it is in that part at all."""
    column = (targets - first).clamp(0, count - 1)
    return column, column == targets - first

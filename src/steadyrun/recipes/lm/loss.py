"""The output layer and the cross-entropy together, a few tokens at a time.

The logits are by far the largest tensor of a training step. Their gradient is known as soon as
they are, so each chunk is turned into gradients for the hidden states and the head, and dropped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from steadyrun.recipes.lm.kernels import linear

IGNORED = -100
_CPU_LOGITS = 1 << 24  # how many exist at once
_ACCELERATOR_LOGITS = 1 << 27


def cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The mean loss of the logits `hidden @ head.T` over the targets that count; 0 if none does."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
    with torch.autocast(device, enabled=False):
        loss: Tensor = _CrossEntropy.apply(
            hidden.flatten(0, -2), head, targets.flatten(), dtype, torch.is_grad_enabled()
        )
    return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype, learning: bool
    ) -> Tensor:
        exact = torch.promote_types(dtype, torch.float32)
        for_hidden, for_head = (learning and needed for needed in ctx.needs_input_grad[:2])
        hidden_grad = torch.zeros_like(hidden, dtype=exact) if for_hidden else None
        head_grad = torch.zeros_like(head, dtype=exact) if for_head else None
        hidden, head = hidden.to(dtype), head.to(dtype)
        counted = targets != IGNORED
        total = hidden.new_zeros((), dtype=exact)
        size = max(1, (_CPU_LOGITS if hidden.is_cpu else _ACCELERATOR_LOGITS) // len(head))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            weights = counted[rows, None]
            wanted = targets[rows, None] * weights
            scores = linear(hidden[rows], head).log_softmax(-1, dtype=exact)
            picked = scores.gather(-1, wanted)
            total -= (picked * weights).sum()
            if for_hidden or for_head:
                errors = scores.exp_().scatter_(-1, wanted, picked.expm1()).mul_(weights).to(dtype)
                if hidden_grad is not None:
                    hidden_grad[rows] = linear(errors, head.T)
                if head_grad is not None:
                    head_grad += linear(errors.T, hidden[rows].T)
        count = counted.sum().clamp(min=1)
        ctx.save_for_backward(hidden_grad, head_grad, count)
        return total / count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *sums, count = ctx.saved_tensors
        return *(None if part is None else part * (grad / count) for part in sums), None, None, None

"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` works in bf16, one matrix at a time, which is very slow on most CPUs.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun.errors import BadInput
from steadyrun.runtime.torch_private import without_compiler

_QUINTIC = (3.4445, -4.7750, 2.0315)  # lifts small singular values fast, and holds all near 1
_ITERATIONS = 4
_RIDGE = 1e-6  # keeps rounding from making an eigenvalue negative, which would grow without bound
_ADAM_RMS = 0.2  # the usual size of AdamW's updates, so that one rate suits both (Liu et al. 2025)
_BATCH_ENTRIES = 1 << 25  # bounds the memory of one batch of matrices
_OUTPUT_LAYERS = frozenset({"head", "lm_head", "embed_out", "classifier", "qa_outputs", "score"})


@without_compiler
class Muon(torch.optim.Optimizer):
    """For matrices and convolution kernels. At one rate, its updates are as large as AdamW's."""

    def __init__(
        self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0, momentum: float = 0.85
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.ndim < 2:
                raise BadInput("Muon trains only matrices. Give the other parameters to AdamW.")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for batch in _batches(p for p in group["params"] if p.grad is not None):
                self._update(batch, group["lr"], group["weight_decay"], group["momentum"])
        return loss

    def _update(self, batch: list[Any], lr: float, weight_decay: float, momentum: float) -> None:
        directions = []
        for parameter in batch:
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].lerp_(parameter.grad, 1 - momentum)
            directions.append(_whole(parameter.grad.lerp(state["momentum"], momentum)).flatten(1))
        for parameter, update in zip(batch, orthogonalise(directions), strict=True):
            if weight_decay:
                parameter.mul_(1 - lr * weight_decay)
            size = _ADAM_RMS * math.sqrt(max(update.shape))
            parameter.sub_(_cut_like(update.reshape(parameter.shape), parameter), alpha=lr * size)


def _whole(matrix: Any) -> Any:
    """Under FSDP each rank holds some rows, and orthogonalising needs them all."""
    return matrix.full_tensor() if hasattr(matrix, "device_mesh") else matrix


def _cut_like(update: Tensor, parameter: Any) -> Tensor:
    if not hasattr(parameter, "device_mesh"):
        return update
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        update, parameter.device_mesh, parameter.placements, src_data_rank=None
    )


def orthogonalise(matrices: list[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values brought near 1. All must have the same shorter side.

    Newton-Schulz multiplies X by a polynomial in X Xᵀ, again and again. Here it runs on those
    small squares alone, so that matrices of different lengths make one batch, and the long side
    is touched only twice.
    """
    a, b, c = _QUINTIC
    wide = [(m.T if len(m) > m.shape[1] else m).float() for m in matrices]
    with _true_fp32():
        # Scaled first, so that the square of a tiny gradient does not underflow.
        wide = [m / m.abs().amax().clamp(min=1e-30) for m in wide]
        gram = torch.stack([m @ m.T for m in wide])
        bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1e-30)
        gram /= bound
        gram.diagonal(dim1=1, dim2=2).add_(_RIDGE)
        total = None
        for remaining in reversed(range(_ITERATIONS)):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            total = factor * bound.rsqrt() if total is None else factor @ total
            if remaining:
                gram = factor @ gram @ factor
        assert total is not None
        return [
            w.T @ left.T if len(m) > m.shape[1] else left @ w
            for m, w, left in zip(matrices, wide, total, strict=True)
        ]


@contextlib.contextmanager
def _true_fp32() -> Iterator[None]:
    """Squaring a matrix leaves no digits to spare for TF32."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def _batches(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    alike = defaultdict(list)
    for parameter in parameters:
        side = min(len(parameter), parameter.numel() // len(parameter))
        alike[side, parameter.device].append(parameter)
    for members in alike.values():
        size = max(1, _BATCH_ENTRIES // max(p.numel() for p in members))
        yield from (members[start : start + size] for start in range(0, len(members), size))


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The matrices that are neither tables to look rows up in nor output layers."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    return {
        parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim >= 2
        and min(len(parameter), parameter.numel() // len(parameter)) > 1
        and parameter not in tables
        and _OUTPUT_LAYERS.isdisjoint(name.split(".")[-2:])
    }

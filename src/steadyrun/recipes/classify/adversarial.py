"""The training loss, with the perturbations of Miyato, Dai and Goodfellow (2017)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadyrun.recipes.classify.batches import NO_LABEL, Batch, classify, embed
from steadyrun.runtime.devices import borrowed_generators

_XI = 0.1  # length of the power iteration's probe


@dataclass(frozen=True)
class Objective:
    """Cross-entropy, plus a term for each of the method's perturbations."""

    method: str  # none, random, at, vat or at+vat
    norm: float
    group: int | None = None  # see `classify`

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        methods = self.method.split("+")
        embedded = embed(model, batch).requires_grad_()  # even if the table is frozen
        # Drawn first, so that all passes start from one state of the generator.
        noise = torch.randn_like(embedded) if {"random", "vat"} & {*methods} else torch.empty(0)

        def logits(shift: Tensor | None = None) -> Tensor:
            # Every pass draws the same dropout, which would otherwise drown the small probe.
            with borrowed_generators(embedded.device):
                inputs = embedded if shift is None else embedded + shift.to(embedded.dtype)
                return classify(model, inputs, batch.mask, self.group, batch.segments)

        def labelled_loss(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.targets, ignore_index=NO_LABEL)

        clean = logits()
        terms = {"clean": labelled_loss(clean)}
        if "at" in methods:
            (gradient,) = torch.autograd.grad(terms["clean"], embedded, retain_graph=True)
            terms["at"] = labelled_loss(logits(scaled(gradient, batch.mask, self.norm)))
        if "random" in methods:
            terms["random"] = labelled_loss(logits(scaled(noise, batch.mask, self.norm)))
        if "vat" in methods:
            terms["vat"] = self._virtual(logits, clean.detach(), noise, batch.mask)
        loss = torch.stack(list(terms.values())).sum()
        return {"loss": loss, **terms} if len(terms) > 1 else {"loss": loss}

    def _virtual(
        self, logits: Callable[[Tensor], Tensor], clean: Tensor, noise: Tensor, mask: Tensor
    ) -> Tensor:
        """How far the prediction moves in its most sensitive direction. It needs no label."""

        def divergence(shift: Tensor) -> Tensor:
            moved, target = logits(shift).log_softmax(-1), clean.log_softmax(-1)
            return F.kl_div(moved, target, reduction="batchmean", log_target=True)

        probe = scaled(noise, mask, _XI).requires_grad_()
        (direction,) = torch.autograd.grad(divergence(probe), probe)
        return divergence(scaled(direction, mask, self.norm))


def scaled(direction: Tensor, mask: Tensor, norm: float) -> Tensor:
    """`direction` with the given L2 norm per example, and zero on padding. Zero stays zero."""
    flat = (direction.detach().float() * mask[..., None]).flatten(1)
    # A confident example's gradient is so small that its squares would underflow.
    flat = F.normalize(flat, p=torch.inf, eps=torch.finfo(flat.dtype).tiny)
    return (norm * F.normalize(flat)).view(direction.shape)

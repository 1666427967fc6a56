"""How well a model predicts chosen tokens. Logits exist only for those, a few at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.recipes.lm.windows import Batch

TOKENS_AT_ONCE = 2048  # in a batch that is only scored
_LOGITS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Amounts:
    """How much is predicted. The loss is a mean over `units`: tokens, or passages."""

    units: int
    tokens: int
    bytes: int

    def present(self, scores: dict[str, float]) -> dict[str, Any]:
        if "accuracy" in scores:  # a count, without the rounding of its means
            scores = scores | {"accuracy": round(scores["accuracy"] * self.units) / self.units}
        loss = scores["loss"]
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(loss))
        bits = loss * self.units / math.log(2) / max(self.bytes, 1)
        return {**scores, "perplexity": perplexity, "bits_per_byte": bits, "tokens": self.tokens}


def predict(model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each window, its total loss in nats, and whether every target was the likeliest token."""
    tokens, targets = batch
    rows, places = (targets != IGNORED).nonzero(as_tuple=True)
    hidden = model(tokens)
    nats = torch.zeros(targets.shape, device=targets.device)
    right = torch.ones_like(targets, dtype=torch.bool)
    size = max(1, _LOGITS_AT_ONCE // model.vocab_size)
    for chosen in zip(rows.split(size), places.split(size), strict=True):
        logits = model.logits(hidden[chosen]).float()
        nats[chosen] = F.cross_entropy(logits, targets[chosen], reduction="none")
        right[chosen] = logits.argmax(-1) == targets[chosen]
    return nats.sum(1), right.all(1)

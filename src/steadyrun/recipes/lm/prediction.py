"""How well a model predicts chosen tokens. Logits exist only for those, a few at a time."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels.loss import IGNORED

Passage = tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]  # tokens, and the token after each
Batch = tuple[Tensor, Tensor]

_TOKENS_AT_ONCE = 2048
_LOGITS_AT_ONCE = 1 << 24


def batch_size(longest: int) -> int:
    return max(1, _TOKENS_AT_ONCE // longest)


def pad(windows: Sequence[Passage]) -> Batch:
    """Padding goes on the right, where a causal model cannot see it."""
    tokens, targets = (
        [torch.from_numpy(part) for part in parts] for parts in zip(*windows, strict=True)
    )
    return pad_sequence(tokens, batch_first=True), pad_sequence(targets, True, IGNORED)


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

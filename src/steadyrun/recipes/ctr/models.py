"""Wide & Deep (Cheng et al. 2016), DeepFM (Guo et al. 2017) and DLRM (Naumov et al. 2019)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steadyrun.base import console
from steadyrun.errors import BadInput

_LIMIT = 5  # standard deviations at which numbers are clipped
_BINS = 4 * _LIMIT + 2  # half a deviation wide, and one for "missing"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model: str = "wdl"
    width: int = 16
    hidden: int = 128
    dropout: float = 0.1
    categories: int
    buckets: int
    means: Sequence[float]  # of each column of numbers
    deviations: Sequence[float]
    click_rate: float

    @property
    def fields(self) -> int:
        """Embeddings per example: a number has one too, that of its bin."""
        return self.categories + len(self.means)

    @property
    def dense(self) -> int:
        """Each number and whether it is missing; and a constant, as there may be no numbers."""
        return 2 * len(self.means) + 1

    @property
    def rows(self) -> int:
        return self.categories * self.buckets + len(self.means) * _BINS


class ClickModel(nn.Module):
    """One table of embeddings for all columns, and a network on what is looked up in it."""

    means: Tensor
    deviations: Tensor
    first_rows: Tensor

    def __init__(self, shape: Architecture, *, sparse: bool = True) -> None:
        super().__init__()
        self.buckets = shape.buckets
        self.prior = math.log(shape.click_rate / (1 - shape.click_rate))
        # A row's wide weight is its last entry, so that an update changes one place, not two.
        width = shape.width + (shape.model != "dlrm")
        # Small, so that a category that training never saw adds next to nothing.
        rows = _allocate(shape.rows, width).uniform_(-0.01, 0.01)
        self.table = nn.Embedding.from_pretrained(rows, freeze=False, sparse=sparse)
        self.network = {"wdl": WideAndDeep, "deepfm": DeepFM, "dlrm": DLRM}[shape.model](shape)

        sizes = torch.tensor([shape.buckets] * shape.categories + [_BINS] * len(shape.means))
        self.register_buffer("first_rows", sizes.cumsum(0) - sizes, persistent=False)
        self.register_buffer("means", torch.tensor(shape.means), persistent=False)
        self.register_buffer("deviations", torch.tensor(shape.deviations), persistent=False)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """The log-odds of a click, from numbers (NaN if missing) and the hashes of categories."""
        missing = numbers.isnan()
        scaled = ((numbers - self.means) / self.deviations).nan_to_num(0).clamp(-_LIMIT, _LIMIT)
        bins = ((2 * scaled).round().long() + _BINS // 2).masked_fill(missing, 0)
        embedded = self.table(torch.cat([codes % self.buckets, bins], 1) + self.first_rows)
        dense = torch.cat([scaled, missing, scaled.new_ones(len(scaled), 1)], 1)
        logits: Tensor = self.network(dense, embedded).float() + self.prior
        return logits


class WideAndDeep(nn.Module):
    """Logistic regression, plus a perceptron on the embeddings."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.wide = nn.Linear(shape.dense, 1, bias=False)
        nn.init.zeros_(self.wide.weight)
        self.deep = _top(shape.dense + shape.fields * shape.width, shape)

    def forward(self, dense: Tensor, embedded: Tensor) -> Tensor:
        vectors, weights = embedded[..., :-1], embedded[..., -1]
        deep = self.deep(torch.cat([dense, vectors.flatten(1)], 1))
        logits: Tensor = weights.sum(1) + (self.wide(dense) + deep).squeeze(1)
        return logits


class DeepFM(WideAndDeep):
    """Adds a factorisation machine: the sum of the dot products of all pairs of embeddings."""

    def forward(self, dense: Tensor, embedded: Tensor) -> Tensor:
        vectors = embedded[..., :-1]
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return super().forward(dense, embedded) + pairs


class DLRM(nn.Module):
    """A perceptron on each pair's dot product, with the numbers as one more embedding."""

    pairs: Tensor

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        count = shape.fields + 1
        self.register_buffer("pairs", torch.triu_indices(count, count, 1), persistent=False)
        self.bottom = _perceptron([shape.dense, shape.hidden // 2, shape.width], 0.0)
        self.top = _top(shape.width + self.pairs.shape[1], shape)

    def forward(self, dense: Tensor, embedded: Tensor) -> Tensor:
        # Of unit scale, so that its products give the small embeddings a gradient from the start.
        bottom = nn.functional.layer_norm(self.bottom(dense), embedded.shape[-1:])
        vectors = torch.cat([bottom[:, None], embedded], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([bottom, products], 1)).squeeze(1)
        return logits


def _allocate(rows: int, width: int) -> Tensor:
    try:
        return torch.empty(rows, width)
    except RuntimeError:
        raise BadInput(
            f"The embeddings need {console.size(4 * rows * width)}, which this machine lacks. "
            "Lower --buckets or --width."
        ) from None


def _top(inputs: int, shape: Architecture) -> nn.Sequential:
    return _perceptron([inputs, shape.hidden, shape.hidden // 2, 1], shape.dropout)


def _perceptron(sizes: Sequence[int], dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*layers[:-2])

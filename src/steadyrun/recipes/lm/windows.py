"""A text as a dataset of windows. An example is its tokens and the targets, already shifted."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from steadyrun.base import files
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.text.holdout import Text
from steadyrun.text.tokenizer import Tokenizer

Ids = npt.NDArray[np.int64]
Example = tuple[Ids, Ids]
Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Opening:
    """The beginning-of-text token, without which some models fail. Every window has it."""

    ids: tuple[int, ...]
    unpredicted: tuple[int, ...]  # the same, unless it also ends a text

    @classmethod
    def of(cls, tokenizer: Tokenizer, context: int) -> Self:
        start = tokenizer.start_ids
        unpredicted = tuple(token for token in start if token != tokenizer.end_id)
        return cls(start if context > len(start) else (), unpredicted)

    def before(self, tokens: Ids, targets: Ids) -> Example:
        if self.unpredicted:
            targets = np.where(np.isin(targets, self.unpredicted), IGNORED, targets)
        if tuple(tokens[: len(self.ids)]) == self.ids:
            return tokens, targets
        return np.append(self.ids, tokens), np.append([IGNORED] * len(self.ids), targets)


class Windows:
    """Windows end to end, so that each token after the first is a target once.

    With `recut`, each slides by a random amount, so that no two epochs have the same cuts.
    """

    def __init__(
        self, text: Text, context: int, tokenizer: Tokenizer, *, recut: bool = False
    ) -> None:
        self.text, self.context, self.recut = text, context, recut
        self.fingerprint = text.fingerprint
        self._opening = Opening.of(tokenizer, context)
        self._length = context - len(self._opening.ids)

    def __len__(self) -> int:
        return -(-(len(self.text) - 1) // self._length)

    def __getitem__(self, index: int) -> Example:
        length = self._length
        start = range(len(self))[index] * length
        if self.recut:
            start += random.randrange(length) - length // 2  # seeded by the runner
            start = max(0, min(start, len(self.text) - 1 - length))
        ids = self.text.ids(start, start + length + 1)
        return self._opening.before(ids[:-1], ids[1:])


class Mixture:
    """Evenly spaced examples of several sets, `total` in all and in proportion to `shares`."""

    def __init__(self, sets: Sequence[Any], shares: Sequence[float], total: int) -> None:
        weights = [share / sum(shares) for share in shares]
        most = min(total, *(len(s) / w for s, w in zip(sets, weights, strict=True) if w))
        counts = [max(1, round(most * weight)) if weight else 0 for weight in weights]
        self._members = [
            (windows, place * len(windows) // count)
            for windows, count in zip(sets, counts, strict=True)
            for place in range(count)
        ]
        self.fingerprint = files.checksum(repr([[s.fingerprint for s in sets], counts]).encode())

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: int) -> Any:
        windows, place = self._members[index]
        return windows[place]


def collate(examples: Sequence[Example]) -> Batch:
    """Padded on the right, where a causal model cannot see it."""
    shape = len(examples), max(len(tokens) for tokens, _ in examples)
    tokens, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for row, (inputs, wanted) in enumerate(examples):
        tokens[row, : len(inputs)], targets[row, : len(inputs)] = inputs, wanted
    return torch.from_numpy(tokens), torch.from_numpy(targets)


def count_targets(batch: Batch) -> int:
    return int(torch.count_nonzero(batch[1] != IGNORED))

"""A text as a dataset of windows. An example is its tokens and the targets, already shifted."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from steadyrun.base import files
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.text.holdout import Text

Example = tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]
Batch = tuple[Tensor, Tensor]


class Windows:
    """Windows end to end, so that each token after the first is a target once.

    With `recut`, each slides by a random amount, so that no two epochs have the same cuts.
    """

    def __init__(self, text: Text, context: int, *, recut: bool = False) -> None:
        self.text, self.context, self.recut = text, context, recut
        self.fingerprint = text.fingerprint

    def __len__(self) -> int:
        return -(-(len(self.text) - 1) // self.context)

    def __getitem__(self, index: int) -> Example:
        start = range(len(self))[index] * self.context
        if self.recut:
            start += random.randrange(self.context) - self.context // 2  # seeded by the runner
            start = max(0, min(start, len(self.text) - 1 - self.context))
        ids = self.text.ids(start, start + self.context + 1)
        return ids[:-1], ids[1:]


class Answers:
    """Windows over records with prompts. Each answer token is a target once, and no window is idle.

    Short records are packed whole. Of a long prompt, the end is kept.
    """

    def __init__(self, text: Text, context: int) -> None:
        self.text = text
        self.fingerprint = text.fingerprint
        self._windows = np.fromiter(_pack(text, context), np.dtype((np.int64, 3)))

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Example:
        start, first_target, stop = self._windows[index]
        ids, trained = self.text.ids(start, stop), self.text.trained(start, stop)
        trained[: first_target - start] = False
        return ids[:-1], np.where(trained, ids, IGNORED)[1:]


class Mixture:
    """Evenly spaced windows of several sets, `total` in all and in proportion to `shares`."""

    def __init__(
        self, sets: Sequence[Windows | Answers], shares: Sequence[float], total: int
    ) -> None:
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

    def __getitem__(self, index: int) -> Example:
        windows, place = self._members[index]
        return windows[place]


def windows_of(text: Text, context: int, *, recut: bool = False) -> Windows | Answers:
    return Answers(text, context) if len(text.file.prompts) else Windows(text, context, recut=recut)


def collate(examples: Sequence[Example]) -> Batch:
    """Padded on the right, where a causal model cannot see it."""
    shape = len(examples), max(len(tokens) for tokens, _ in examples)
    tokens, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for row, (inputs, wanted) in enumerate(examples):
        tokens[row, : len(inputs)], targets[row, : len(inputs)] = inputs, wanted
    return torch.from_numpy(tokens), torch.from_numpy(targets)


def count_targets(batch: Batch) -> int:
    return int(torch.count_nonzero(batch[1] != IGNORED))


def _pack(text: Text, context: int) -> Iterator[tuple[int, int, int]]:
    """The start, the first target and the stop of each window."""
    records = np.append(0, text.place(text.file.ends))
    edges = np.concatenate([[0], text.place(text.file.prompts), [len(text)]]).reshape(-1, 2)
    answer_starts, answer_stops = edges[edges[:, 0] < edges[:, 1]].T.copy()
    done = 1  # the first token follows nothing
    while (answer := answer_stops.searchsorted(done, "right")) < len(answer_stops):
        first = max(done, answer_starts[answer])
        record = records.searchsorted(first, "right")
        end = min(answer_stops[answer], records[record])
        # As much of the record as fits with its answer. A long answer still sees some of it.
        room = context // 2 if first == answer_starts[answer] else context // 4
        start = min(first - 1, max(records[record - 1], min(end - 1 - context, first - room)))
        stop = min(start + context + 1, len(text))
        if (last_whole := records[records.searchsorted(stop, "right") - 1]) >= end:
            stop = last_whole
        elif stop > end:  # in a long chat, a later answer waits for a window that shows its prompt
            stop = max(end, answer_stops[answer_stops.searchsorted(stop, "right") - 1])
        yield start, first, stop
        done = stop

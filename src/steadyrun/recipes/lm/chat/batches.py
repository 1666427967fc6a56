"""Batches of records, and their loss. No record sees another, and only answers meet the head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.models.packing import Tree
from steadyrun.text.records.encoding import Marked
from steadyrun.text.records.sets import Example

_MOST_PADDING = 0.2  # of a pass of padded rows
_ROUND = 64  # tokens; where shapes are compiled, a row's length is a multiple of this


@dataclass(frozen=True)
class Pass:
    """One call of the model: a tree of prefixes, or else rows padded on the right."""

    tokens: Tensor
    tree: Tree | None
    wanted: Tensor  # the places, in `tokens` flattened, that have a target
    targets: Tensor
    owners: Tensor  # for each target, its sequence in the batch

    def to(self, device: torch.device) -> Self:
        return replace(self, **{k: v.to(device) for k, v in vars(self).items() if v is not None})

    def hidden(self, model: LanguageModel) -> Tensor:
        if self.tree:
            return model.packed(self.tokens, self.tree, self.wanted)
        states: Tensor = model(self.tokens)
        return states.flatten(0, 1).index_select(0, self.wanted)


@dataclass(frozen=True)
class Batch:
    passes: list[Pass]
    numbers: Tensor  # of the records, in their set
    sequences: int
    trained: int  # tokens
    read: int

    def to(self, device: torch.device) -> Self:
        passes = [each.to(device) for each in self.passes]
        return replace(self, passes=passes, numbers=self.numbers.to(device))

    def noisy(self, chance: float, vocab_size: int) -> Self:
        passes = [replace(p, tokens=with_noise(p.tokens, chance, vocab_size)) for p in self.passes]
        return replace(self, passes=passes)


@dataclass(frozen=True)
class Collate:
    packing_limit: int  # the longest sequence that the model takes in a tree
    one_pass: bool = False  # every rank must call the model equally often
    compiled_up_to: int | None = None  # the model's positions, where each new shape is compiled

    def __call__(self, examples: Sequence[Example]) -> Batch:
        # What follows the last answer cannot change the loss.
        whole = [sequence for example in examples for sequence in example.sequences]
        sequences = [Marked(each.ids[: _end(each)], each.trained[: _end(each)]) for each in whole]
        lengths = [len(each.ids) - 1 for each in sequences]
        if max(lengths) <= self.packing_limit and not self.compiled_up_to:
            passes = [_packed(sequences)]
        elif self.one_pass or self.compiled_up_to:
            passes = [self._padded(sequences, range(len(sequences)))]
        else:
            passes = [self._padded(sequences, group) for group in _alike(lengths)]
        trained = sum(int(each.trained[1:].sum()) for each in sequences)
        numbers = torch.tensor([example.number for example in examples])
        return Batch(passes, numbers, len(sequences), trained, sum(lengths) + len(lengths))

    def _padded(self, sequences: Sequence[Marked], group: Sequence[int]) -> Pass:
        width = max(len(sequences[index].ids) - 1 for index in group)
        if self.compiled_up_to:
            width = min(-(-width // _ROUND) * _ROUND, self.compiled_up_to)
        tokens = np.zeros((len(group), width), np.int64)
        targets = np.full_like(tokens, IGNORED)
        for row, index in enumerate(group):
            ids, trained = sequences[index]
            tokens[row, : len(ids) - 1] = ids[:-1]
            targets[row, : len(ids) - 1] = np.where(trained, ids, IGNORED)[1:]
        wanted = np.flatnonzero((targets != IGNORED) | bool(self.compiled_up_to))
        owners = np.array(group)[wanted // width]
        arrays = wanted, targets.ravel()[wanted], owners
        return Pass(torch.from_numpy(tokens), None, *map(torch.from_numpy, arrays))


def answer_loss(model: LanguageModel, batch: Batch, noise: float = 0.0, vocab: int = 0) -> Tensor:
    """The mean over all trained tokens."""
    passes = batch.noisy(noise, vocab).passes
    hidden = torch.cat([each.hidden(model) for each in passes])
    return model.mean_loss(hidden, torch.cat([each.targets for each in passes]))


def log_likelihoods(model: LanguageModel, batch: Batch) -> Tensor:
    """Of the trained tokens of each sequence."""
    hidden = torch.cat([each.hidden(model) for each in batch.passes])
    losses = model.token_losses(hidden, torch.cat([each.targets for each in batch.passes]))
    owners = torch.cat([each.owners for each in batch.passes])
    # A masked sum adds in a fixed order on every device, which a scatter does not.
    is_own = owners == torch.arange(batch.sequences, device=owners.device)[:, None]
    return -(losses * is_own).sum(1)


def with_noise(tokens: Tensor, chance: float, vocab_size: int) -> Tensor:
    if not chance:
        return tokens
    replaced = torch.rand(tokens.shape, device=tokens.device) < chance
    return torch.where(replaced, torch.randint_like(tokens, vocab_size), tokens)


def count_trained(batch: Batch) -> int:
    return batch.trained


def count_read(batch: Batch) -> int:
    return batch.read


def count_records(batch: Batch) -> int:
    return len(batch.numbers)


def _end(sequence: Marked) -> int:
    """A cut can leave one answer of a pair with no token."""
    return sequence.last_answer.stop if sequence.trained.any() else 2


def _packed(sequences: Sequence[Marked]) -> Pass:
    tree, paths = Tree.of([each.ids[:-1] for each in sequences])
    wanted = [path[each.trained[1:]] for path, each in zip(paths, sequences, strict=True)]
    targets = [each.ids[1:][each.trained[1:]] for each in sequences]
    owners = np.repeat(np.arange(len(sequences)), [len(each) for each in wanted])
    arrays = np.concatenate(wanted), np.concatenate(targets), owners
    return Pass(tree.tokens, tree, *map(torch.from_numpy, arrays))


def _alike(lengths: Sequence[int]) -> list[list[int]]:
    """Sequences in groups of about one length."""
    groups = list[list[int]]()
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        group = [*groups[-1], index] if groups else []
        real = sum(lengths[member] for member in group)
        if group and real >= (1 - _MOST_PADDING) * len(group) * lengths[group[0]]:
            groups[-1] = group
        else:
            groups.append([index])
    return groups

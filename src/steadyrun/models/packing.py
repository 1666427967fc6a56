"""Many sequences as one row, with no padding, in which a shared prefix is computed once.

The sequences form a tree of prefixes, laid out depth first. A token attends to its ancestors
alone, so each sequence comes out as it would by itself. Attention is taken a block of the row at
a time, and its cost grows in step with the number of sequences.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional as F

from steadyrun.models.kernels.dropout import causal_attention
from steadyrun.text.tokenizer import shared_length

Indices = npt.NDArray[np.int64]

_BLOCK = 128  # tokens; shorter branches share a call of attention


class Packing(Protocol):
    """Where the tokens of a row stand in their sequences, and what each of them may see."""

    @property
    def positions(self) -> Tensor: ...

    def attend(
        self,
        layer: object,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rate: float,
        scale: float,
    ) -> Tensor:
        """Each tensor is [1, heads, tokens, head width]. Heads may share keys and values."""


@dataclass(frozen=True)
class _Block:
    queries: int
    keys: int  # the ancestors of its first token, and then its own tokens
    is_causal: bool  # it has no branch, and so few ancestors that a plain causal pass is cheapest


@dataclass(frozen=True)
class Tree:
    tokens: Tensor
    positions: Tensor
    ends: Tensor  # for each token, where its descendants end
    seen: Tensor  # the keys of each block, end to end
    blocks: list[_Block]
    _masks: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, sequences: Sequence[Indices]) -> tuple[Self, list[Indices]]:
        """The tree, and for each sequence the places of its tokens in the row."""
        paths = [np.zeros(0, np.int64)] * len(sequences)
        branches: list[tuple[Indices, Indices]] = []  # the path to each, and its new tokens
        before, path, size = paths[0], paths[0], 0
        # In sorted order a sequence shares the most with the one before it.
        for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tolist()):
            ids = sequences[index]
            shared = shared_length(before, ids)
            if len(new := ids[shared:]):
                branches.append((path[:shared], new))
            path = paths[index] = np.append(path[:shared], np.arange(size, size + len(new)))
            before, size = ids, size + len(new)

        ends, seen, blocks, start = np.zeros(size, np.int64), [], [], 0
        for group in _grouped(branches):
            first, ancestors = start, group[0][0]
            for above, new in group:
                ends[above] = ends[start : start + len(new)] = start + len(new)
                start += len(new)
            seen += [ancestors, np.arange(first, start)]
            count = start - first
            is_causal = len(group) == 1 and len(ancestors) <= count // 2
            blocks.append(_Block(count, len(ancestors) + count, is_causal))
        tokens = [new for _, new in branches]
        positions = [len(above) + np.arange(len(new)) for above, new in branches]
        arrays = np.concatenate(tokens), np.concatenate(positions), ends, np.concatenate(seen)
        row, places, subtrees, keys = map(torch.from_numpy, arrays)
        return cls(row, places, subtrees, keys, blocks), paths

    def to(self, device: torch.device) -> Self:
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved, _masks={})  # type: ignore[arg-type]

    def attend(
        self,
        layer: object,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rate: float,
        scale: float,
    ) -> Tensor:
        sizes = [block.keys for block in self.blocks]
        # One gather for all blocks: the gradient of each gather is as large as the whole row.
        parts = zip(
            queries.split([block.queries for block in self.blocks], 2),
            keys.index_select(2, self.seen).split(sizes, 2),
            values.index_select(2, self.seen).split(sizes, 2),
            strict=True,
        )
        mixed = [self._attend(number, *part, rate, scale) for number, part in enumerate(parts)]
        return torch.cat([part.transpose(1, 2) for part in mixed], 1).transpose(1, 2)

    def _attend(
        self, number: int, queries: Tensor, keys: Tensor, values: Tensor, rate: float, scale: float
    ) -> Tensor:
        block = self.blocks[number]
        if rate or not queries.is_cpu:  # those kernels need keys for each head
            keys, values = (_for_each_head(part, queries) for part in (keys, values))
        if block.is_causal:  # blank queries stand in for the ancestors
            blanks = block.keys - block.queries
            queries = F.pad(queries, (0, 0, blanks, 0))
            return causal_attention(queries, keys, values, rate, scale)[:, :, blanks:]
        if (mask := self._masks.get((number, queries.dtype))) is None:
            start = sum(before.keys for before in self.blocks[:number])
            seen = self.seen[start : start + block.keys]
            own = seen[-block.queries :, None]
            mask = _additive((seen <= own) & (own < self.ends[seen]), queries.dtype)
            self._masks[number, queries.dtype] = mask
        return F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            mask,
            rate,
            scale=scale,
            enable_gqa=keys.shape[1] < queries.shape[1],
        )


class Growing:
    """A tree whose sequences grow by a token at a time. It keeps each layer's keys and values."""

    def __init__(self, tree: Tree, paths: Sequence[Indices]) -> None:
        self.positions = tree.positions
        self._tree: Tree | None = tree
        self._start, self._stop = 0, len(tree.tokens)
        self._layers: dict[object, list[Tensor]] = {}
        self._visible = tree.tokens.new_zeros(len(paths), self._stop, dtype=torch.bool)
        for row, path in zip(self._visible, paths, strict=True):
            row[torch.from_numpy(path)] = True

    def grow(self, sequences: Tensor) -> None:
        """The next pass reads one token for each of these sequences."""
        self._tree, self._start, self._stop = None, self._stop, self._stop + len(sequences)
        if self._stop > self._visible.shape[1]:
            more = self._stop // 2 + len(sequences)
            self._visible = F.pad(self._visible, (0, more))
            for layer, kept in self._layers.items():
                self._layers[layer] = [F.pad(store, (0, 0, 0, more)) for store in kept]
        self.positions = self._visible[sequences].sum(1)
        self._visible[sequences, torch.arange(self._start, self._stop).to(sequences)] = True
        self._mask = self._visible[sequences, : self._stop]

    def attend(
        self,
        layer: object,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rate: float,
        scale: float,
    ) -> Tensor:
        if self._tree is not None:
            self._layers[layer] = [keys, values]
            return self._tree.attend(layer, queries, keys, values, rate, scale)
        kept = self._layers[layer]
        for store, new in zip(kept, (keys, values), strict=True):
            store[:, :, self._start : self._stop] = new
        # Heads that share their keys go as more queries of one head, so that no key is copied.
        grouped = queries.reshape(1, keys.shape[1], -1, queries.shape[3])
        mask = self._mask.repeat(queries.shape[1] // keys.shape[1], 1)
        keys, values = (store[:, :, : self._stop] for store in kept)
        mixed = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return mixed.reshape(queries.shape)


def _grouped(branches: Sequence[tuple[Indices, Indices]]) -> list[list[tuple[Indices, Indices]]]:
    numbers, number, size = [], 0, 0
    for _, new in branches:
        if size + len(new) > _BLOCK:
            number, size = number + 1, 0
        numbers.append(number)
        size += len(new)
    groups = itertools.groupby(zip(numbers, branches, strict=True), lambda pair: pair[0])
    return [[branch for _, branch in group] for _, group in groups]


def _for_each_head(shared: Tensor, queries: Tensor) -> Tensor:
    times = queries.shape[1] // shared.shape[1]
    return shared if times == 1 else shared.repeat_interleave(times, 1)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Made once: torch would turn a mask of booleans into one of these in every layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)

"""Add the gradients of micro-batches in their global order, whichever ranks computed them.

In each round every rank has one micro-batch. The ranks exchange slices of their gradients, and
each adds up its own slice, rank by rank. Every element so meets the same additions in the same
order as in one process.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from steadyrun.runtime.world import World

_BUCKET_BYTES = 1 << 25
_NOTHING = -0.0  # adding it changes no number, whereas 0.0 would turn -0.0 into 0.0


class OrderedSum:
    """The sum of one update. `tables` are those of the parameters whose gradients are sparse."""

    def __init__(
        self, parameters: Sequence[Tensor], tables: Collection[Tensor], world: World
    ) -> None:
        self._world, self._parameters = world, parameters
        dense = [p for p in parameters if p not in tables]
        self._buckets = [_Bucket(members, world) for members in _grouped(dense)]
        self._sparse: dict[Tensor, list[tuple[int, Tensor]]] = {
            p: [] for p in parameters if p in tables
        }
        self._used: set[int] = set()
        self._rounds = 0

    def add_round(self) -> None:
        """Take the parameters' gradients. Every rank calls it, even one that made no pass."""
        self._used |= {n for n, p in enumerate(self._parameters) if p.grad is not None}
        number = self._rounds * self._world.size + self._world.rank
        for table, parts in self._sparse.items():
            if (gradient := table.grad) is not None:
                parts.append((number, gradient.cpu()))
            table.grad = None
        for bucket in self._buckets:
            bucket.add_round()
        self._rounds += 1

    def finish(self) -> None:
        """Give each parameter its sum. One that no pass used has none, so it is not updated."""
        used = {self._parameters[n] for theirs in self._world.gather(self._used) for n in theirs}
        while self._buckets:
            for parameter, total in self._buckets.pop().totals():
                if parameter in used:  # fused optimizers need the parameter's own strides
                    parameter.grad = torch.empty_like(parameter).copy_(total)
        for table, mine in self._sparse.items():
            if parts := dict(part for theirs in self._world.gather(mine) for part in theirs):
                in_order = (parts[number] for number in sorted(parts))
                table.grad = functools.reduce(torch.add, in_order).to(table.device)


class _Bucket:
    """Parameters of one type, whose gradients travel together as one row for each rank."""

    def __init__(self, parameters: list[Tensor], world: World) -> None:
        self._parameters, self._ranks = parameters, world.size
        self._sizes = [parameter.numel() for parameter in parameters]
        self._total = parameters[0].new_full((-(-sum(self._sizes) // world.size),), _NOTHING)

    def add_round(self) -> None:
        rows = self._total.new_empty(self._ranks, len(self._total))
        rows.view(-1)[sum(self._sizes) :] = _NOTHING
        for parameter, place in self._places(rows):
            if parameter.grad is None:
                place.fill_(_NOTHING)
            else:
                place.copy_(parameter.grad.to_dense())
            parameter.grad = None
        if self._ranks > 1:
            sent, rows = rows, torch.empty_like(rows)
            dist.all_to_all_single(rows, sent)
        for row in rows:
            self._total += row

    def totals(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._ranks == 1:
            return self._places(self._total)
        rows = self._total.new_empty(self._ranks, len(self._total))
        dist.all_gather(list(rows), self._total)
        return self._places(rows)

    def _places(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        pieces = rows.view(-1)[: sum(self._sizes)].split(self._sizes)
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            yield parameter, piece.view(parameter.shape)


def _grouped(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    groups: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)
    before = 0
    for parameter in parameters:
        groups[parameter.dtype, before // _BUCKET_BYTES].append(parameter)
        before += parameter.nbytes
    return list(groups.values())

"""Whatever the user gives as data, behind one interface."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils import data as torch_data

from steadyrun.base import console
from steadyrun.data import order
from steadyrun.data.batches import Collate
from steadyrun.data.indexed import Indexed
from steadyrun.data.ready_made import Recogniser
from steadyrun.data.request import Request
from steadyrun.data.stream import Stream
from steadyrun.errors import BadInput


class Source(Protocol):
    size: int | None  # positions per epoch, if known

    @property
    def batched(self) -> bool:
        """Whether each position is a whole batch, which the user has made."""

    def fingerprint(self) -> str: ...

    def contents(self) -> str | None:
        """A second fingerprint, of what the first does not reach, if there is any such."""

    def passes_at(self, position: int, epochs: float | None) -> int:
        """The passes that are complete before `position`."""

    def available(self, span: range, epochs: float | None) -> range:
        """The part of `span` before the data runs out."""

    def fetch(self, request: Request) -> list[Any]:
        """This rank's micro-batches."""

    def load(self, span: range) -> Any:
        """One micro-batch out of the span last asked for."""

    def peek(self) -> Any:
        """A small batch to try things on, or None if reading one would use it up."""

    def prefetch(self, request: Request) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class LoadOptions:
    """How data is to be read. A DataLoader's own choices fill in what is left open."""

    name: str
    seed: int
    collate: Collate | None = None
    shuffle: bool = True
    workers: int | None = None
    whole: bool = False  # every example counts, whatever a DataLoader would drop or draw
    subset: int | None = None  # read a fixed, seeded choice of this many examples
    legacy: bool = False  # the run was begun by version 0.1.0, and goes on reading as that did
    recogniser: Recogniser | None = None  # else iterables hold examples

    @property
    def sets_epoch(self) -> bool:
        """Whether data that has a `set_epoch` is told of each pass."""
        return not (self.whole or self.legacy)


def open_source(data: Any, reading: LoadOptions) -> Source:
    if isinstance(data, torch_data.DataLoader):
        return _open_loader(data, reading)
    if isinstance(data, tuple) and _are_columns(data, reading.name):
        data = torch_data.TensorDataset(*map(torch.as_tensor, data))
    elif isinstance(data, Mapping) and _are_columns(list(data.values()), reading.name):
        data = torch_data.StackDataset(**data)
    recogniser = None if reading.collate or reading.legacy else reading.recogniser
    if not _is_indexed(data, reading.name):
        return _open_stream(data, reading, batched=recogniser.is_batch if recogniser else False)
    if recogniser and isinstance(data, list | tuple) and recogniser.is_batch(data[0]):
        return _open_stream(data, reading, batched=True)
    return _open_indexed(data, reading)


def own_batch_size(data: Any) -> int | None:
    return data.batch_size if isinstance(data, torch_data.DataLoader) else None


def made_batch_size(data: Any) -> int | None:
    """The size of the batches that a DataLoader makes, if it or its batch sampler says."""
    size = getattr(getattr(data, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def own_collate(data: Any) -> Collate | None:
    """The function that makes a DataLoader's batches, unless it is torch's."""
    batches = isinstance(data, torch_data.DataLoader) and data.batch_sampler is not None
    return (
        data.collate_fn if batches and data.collate_fn is not torch_data.default_collate else None
    )


def _open_stream(data: Any, reading: LoadOptions, *, batched: Any) -> Stream:
    def contents() -> str | None:
        is_loader = isinstance(data, torch_data.DataLoader)
        held = data.dataset if is_loader else data
        # Other datasets may be indexed by what only their sampler knows, such as lists of rows.
        if isinstance(held, list | tuple | torch.Tensor | torch_data.TensorDataset):
            indexed = _open_indexed(held, LoadOptions(reading.name, reading.seed))
            return indexed.contents() or indexed.fingerprint()
        return None

    return Stream(
        data,
        reading.collate,
        reading.seed,
        reading.name,
        batched=batched,
        set_epoch=reading.sets_epoch,
        contents=contents,
    )


def _open_indexed(
    dataset: Any,
    reading: LoadOptions,
    weights: np.ndarray | None = None,
    worker_init: Any = None,
    epoch: int | None = None,
) -> Indexed:
    seed, name, size = reading.seed, reading.name, len(dataset)
    sequence = order.shuffled(size, seed, name, epoch)
    if reading.subset is not None and reading.subset < size:
        # The same examples in every run, and outside one.
        choice = sequence if reading.legacy else order.shuffled(size, 0, "eval eval")
        dataset = torch_data.Subset(dataset, np.sort(choice(np.arange(reading.subset))).tolist())
    if not reading.shuffle:
        sequence = order.sequential(min(epoch or size, len(dataset)))
    elif weights is not None:
        sequence = order.weighted(weights, seed, name)
    collate, workers, set_epoch = reading.collate, reading.workers or 0, reading.sets_epoch
    return Indexed(
        dataset, sequence, collate, seed, name, workers, worker_init, epoch, set_epoch=set_epoch
    )


def _open_loader(loader: torch_data.DataLoader[Any], reading: LoadOptions) -> Source:
    """Take a loader apart, to reach its examples by position; else iterate over it as it is."""
    dataset: Any = loader.dataset
    sampler: Any = loader.sampler
    given = reading

    def as_it_is(data: Any = loader, convert: Collate | None = None) -> Stream:
        if given.collate and not given.whole:
            console.warn(f"The loader of {given.name!r} makes its own batches; collate= is unused.")
        return _open_stream(data, replace(given, collate=convert), batched=True)

    reading = replace(reading, collate=reading.collate or own_collate(loader))
    if reading.workers is None:
        reading = replace(reading, workers=loader.num_workers)
    if type(loader).__iter__ is not torch_data.DataLoader.__iter__ and not reading.legacy:
        return as_it_is()  # a subclass with a way of its own
    if loader.batch_size is None:
        # torch can read only the two kinds of dataset; a plain iterable of batches is read here.
        is_dataset = hasattr(dataset, "__getitem__")
        return as_it_is() if is_dataset else as_it_is(dataset, loader.collate_fn)
    if not _is_indexed(dataset, reading.name):
        if hasattr(loader, "state_dict"):
            return as_it_is()
        return _open_stream(dataset, reading, batched=False)

    kind, weights = type(sampler), None
    if kind is torch_data.SubsetRandomSampler:
        dataset = torch_data.Subset(dataset, sampler.indices)
    elif kind is torch_data.WeightedRandomSampler and sampler.replacement:
        weights = sampler.weights.numpy()
    elif kind in (torch_data.SequentialSampler, torch_data.DistributedSampler):
        reading = replace(reading, shuffle=reading.shuffle and getattr(sampler, "shuffle", False))
    elif kind is not torch_data.RandomSampler:
        return as_it_is()
    epoch = len(dataset) if kind is torch_data.DistributedSampler else len(sampler)
    epoch -= epoch % loader.batch_size if loader.drop_last else 0
    return _open_indexed(
        dataset, reading, weights, loader.worker_init_fn, None if reading.whole else epoch
    )


def _is_indexed(data: Any, name: str) -> bool:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not (indexed or isinstance(data, Iterable)):
        raise BadInput(
            f"The data of {name!r} is a {type(data).__name__}. Expected a dataset with a length "
            "and indexing, tensors, a DataLoader or an iterable of examples."
        )
    if not indexed or isinstance(data, torch_data.IterableDataset):
        return False
    if len(data) == 0:
        raise BadInput(f"The data of {name!r} is empty.")
    return True


def _are_columns(values: Sequence[Any], name: str) -> bool:
    if not values or not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        return False
    if len(lengths := {len(tensor) for tensor in values}) != 1:
        raise BadInput(f"The tensors of {name!r} differ in length: {sorted(lengths)}.")
    return True

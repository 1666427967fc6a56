"""Data that is read by index: any position is reached at once."""

import contextlib
import functools
import multiprocessing
import multiprocessing.resource_tracker
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from steadyrun.base import console
from steadyrun.base.seeds import key
from steadyrun.data import batches, order
from steadyrun.data.request import Request
from steadyrun.data.stamp import stamp
from steadyrun.runtime import torch_private
from steadyrun.runtime.devices import seed_generators

_SAMPLED = 16  # examples in a fingerprint


class Indexed:
    batched = False

    def __init__(
        self,
        dataset: Any,
        sequence: order.Order,
        collate: batches.Collate | None,
        seed: int,
        name: str,
        workers: int = 0,
        worker_init: Callable[[int], None] | None = None,
        epoch: int | None = None,
        *,
        set_epoch: bool = False,
    ) -> None:
        self.size: int | None = epoch or len(dataset)
        self._stamp: list[object] = []  # of the dataset, when it was last read ahead
        self._indices = order.by_blocks(sequence)
        self._examples = _Examples(dataset, collate, seed, name, self.size if set_epoch else None)
        self._name = name
        self._workers, self._worker_init = workers, worker_init
        self._pool: _Pool | None = None
        self._ready: tuple[Request, list[Any]] | None = None

    def fingerprint(self) -> str:
        examples, size = self._examples, len(self._examples.dataset)
        if isinstance(own := getattr(examples.dataset, "fingerprint", None), str):
            return f"{size} examples, {own}"
        if examples.tensors is not None:
            return f"{size} examples, {batches.digest([examples.tensors, examples.rows])}"
        (first, _), (second, _) = self._digests
        if first == second:
            return f"{size} examples, {first}"
        console.warn(
            f"The examples of {self._name!r} differ from one reading to the next, so a resume will "
            "not be exact. Draw on the global generators of Python, NumPy or torch instead."
        )
        return f"{size} examples"

    def contents(self) -> str | None:
        """Version 0.1.0 did not look inside objects, so its fingerprint must stay blind to them."""
        examples = self._examples
        named = isinstance(getattr(examples.dataset, "fingerprint", None), str)
        if named or examples.tensors is not None:
            return None
        (shallow, first), (_, second) = self._digests
        return first if first == second != shallow else None

    @functools.cached_property
    def _digests(self) -> list[tuple[str, str]]:
        """Of two readings of some examples: without what is inside objects, and with it."""
        last = len(self._examples.dataset) - 1
        indices = np.unique(np.linspace(0, last, _SAMPLED, dtype=np.int64))
        readings = (self._examples.read(0, indices) for _ in range(2))
        return [(batches.digest(read), batches.digest(read, deep=True)) for read in readings]

    def passes_at(self, position: int, epochs: float | None) -> int:
        return position // (self.size or 1)

    def available(self, span: range, epochs: float | None) -> range:
        return span

    def load(self, span: range) -> Any:
        return self._examples.batch(span.start, self._indices(span))

    def peek(self) -> Any:
        return self.load(range(2))

    def fetch(self, request: Request) -> list[Any]:
        if (self._ready or self._pool) and self._examples.stamp() != self._stamp:
            self.close()  # a hook has changed the dataset, and a resume would read it afresh
        ready, self._ready = self._ready, None
        if ready and ready[0] == request:
            return ready[1]
        if not self._workers or self._examples.tensors is not None:
            return self._examples[self._work(request)]
        if self._pool is None or self._pool.expected != request:
            self.close()
            self._pool = _Pool(
                self._examples, request, self._work, self._workers, self._worker_init
            )
            self._stamp = self._examples.stamp()
        return self._pool.take()

    def prefetch(self, request: Request) -> None:
        """Read on this thread while an accelerator works: another would race with dropout."""
        if not self._workers:
            self._ready = request, self.fetch(request)
            self._stamp = self._examples.stamp()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = self._ready = None

    def _work(self, request: Request) -> "Work":
        spans = map(request.micro, request.mine)
        return [(span.start, self._indices(span)) for span in spans]


Work = list[tuple[int, np.ndarray]]  # for each micro-batch: its first position, and its indices


class _Examples:
    """The part that worker processes get. With the length of an `epoch`, it calls `set_epoch`."""

    def __init__(
        self, dataset: Any, collate: batches.Collate | None, seed: int, name: str, epoch: int | None
    ) -> None:
        self.dataset, self._collate, self._seed, self._name = dataset, collate, seed, name
        self.rows: np.ndarray | None = None
        while type(dataset) is Subset:
            chosen = np.asarray(dataset.indices)
            self.rows = chosen if self.rows is None else chosen[self.rows]
            dataset = dataset.dataset
        self._base = dataset
        self._epoch = epoch if hasattr(dataset, "set_epoch") else None
        self._epoch_set: int | None = None
        # Plain tensors hold no randomness, so a batch of them is a single gather.
        self.tensors: Any = None
        if collate is None and type(dataset) in (TensorDataset, torch.Tensor):
            self.tensors = dataset.tensors if type(dataset) is TensorDataset else dataset

    def __getitem__(self, work: Work) -> list[Any]:
        return [self.batch(position, indices) for position, indices in work]

    def stamp(self) -> list[object]:
        return stamp(self._base, self._collate)

    def batch(self, position: int, indices: np.ndarray) -> Any:
        if self.tensors is None:
            examples = self.read(position, indices)
            seed_generators(key(self._seed, self._name, "collate", position))
            return (self._collate or batches.stack)(examples)
        rows = torch.from_numpy(indices if self.rows is None else self.rows[indices])
        if isinstance(self.tensors, torch.Tensor):
            return _gather(self.tensors, rows)
        return [_gather(tensor, rows) for tensor in self.tensors]

    def read(self, position: int, indices: np.ndarray) -> Any:
        rows = (indices if self.rows is None else self.rows[indices]).tolist()
        if getattr(self._base, "__getitems__", None):
            self._set_epoch(position)
            seed_generators(key(self._seed, self._name, position))
            return self._base.__getitems__(rows)
        examples = []
        for offset, row in enumerate(rows):
            self._set_epoch(position + offset)
            seed_generators(key(self._seed, self._name, position + offset))
            examples.append(self._base[row])
        return examples

    def _set_epoch(self, position: int) -> None:
        if self._epoch and (number := position // self._epoch) != self._epoch_set:
            seed_generators(key(self._seed, self._name, "epoch", number))
            self._base.set_epoch(number)
            self._epoch_set = number


def _gather(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))


class _Pool:
    """Worker processes that read ahead, on the guess that each request follows the last."""

    def __init__(
        self,
        examples: Any,
        first: Request,
        work: Callable[[Request], Work],
        workers: int,
        worker_init: Callable[[int], None] | None,
    ) -> None:
        def guesses() -> Iterator[Work]:
            request = first
            while True:
                yield work(request)
                request = request.following()

        self.expected = first
        before = set(multiprocessing.active_children())
        with deaf_children(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                examples,
                batch_size=None,
                sampler=guesses(),
                num_workers=workers,
                collate_fn=list,
                worker_init_fn=worker_init,
                generator=torch.Generator(),  # else it draws from the global one
            )
            self._results = iter(loader)
        self._processes = set(multiprocessing.active_children()) - before

    def take(self) -> list[Any]:
        self.expected = self.expected.following()
        result: list[Any] = next(self._results)
        return result

    def close(self) -> None:
        # A traceback may still hold the iterator, so its own clean-up cannot be waited for.
        torch_private.stop_workers(self._results)
        for process in self._processes:
            process.kill()


@contextlib.contextmanager
def deaf_children() -> Iterator[None]:
    """Workers inherit blocked signals, so one sent to the whole group lets the step finish."""
    blocked = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP}
    if multiprocessing.get_start_method() != "fork":
        multiprocessing.resource_tracker.ensure_running()  # its start unblocks SIGINT and SIGTERM
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

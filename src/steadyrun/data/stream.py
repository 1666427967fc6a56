"""Data that can only be read in order. Every rank reads all of it and keeps its share."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from steadyrun.base import console, heartbeat
from steadyrun.base.seeds import key
from steadyrun.data import batches
from steadyrun.data.request import Request
from steadyrun.errors import BadInput
from steadyrun.runtime.devices import seed_generators

_END = object()


class Stream:
    """`batched` says whether each item is a whole batch, or tells so from the first one and
    its iterator. A whole batch goes to `collate` alone, as in a DataLoader.

    With `set_epoch`, whatever in the data has that method is told of each pass.
    """

    def __init__(
        self,
        data: Any,
        collate: batches.Collate | None,
        seed: int,
        name: str,
        *,
        batched: bool | Callable[[Any, Any], bool] = False,
        set_epoch: bool = False,
        contents: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.size: int | None = None
        with contextlib.suppress(TypeError):
            self.size = len(data)
        self.passes, self.contents = 0, contents
        self._data, self._collate, self._seed, self._name = data, collate, seed, name
        self._batched, self._is_guess = batched, callable(batched)
        self._setters = _epoch_setters(data) if set_epoch else []
        self._from_datasets = _is_from_datasets(data)
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        if self._from_datasets and (_has_shuffle_buffer(data) or not set_epoch):
            # Its state lacks the buffer, and every later pass starts from it until `set_epoch`.
            self._stateful = False
        self._iterator: Iterator[Any] | None = None
        self._position = self._first = 0  # of the next item, and of the first of this pass
        self._ahead: list[Any] = []  # the next item, if it has been looked at
        self._state_before_ahead: Any = None
        if isinstance(data, Iterator) and getattr(data, "gi_suspended", False):
            raise BadInput(f"The generator of {name!r} has been read from. Give a new one.")
        self._span = range(0)
        self._items: list[Any] = []

    @property
    def batched(self) -> bool:
        if callable(self._batched):
            if self._stateful and not self._ahead:
                self._state_before_ahead = copy.deepcopy(self._data.state_dict())
            self._batched = self._look_ahead() and self._batched(self._ahead[0], self._iterator)
        return self._batched

    def fingerprint(self) -> str:
        return "a stream"  # reading it to hash it might use it up

    def passes_at(self, position: int, epochs: float | None) -> int:
        """Only the next read shows that a pass has ended. Its item, if any, must be used next."""
        self._seek(position)
        if position and not self._is_used_up(epochs):
            self._look_ahead()
        return self.passes

    def available(self, span: range, epochs: float | None) -> range:
        self._seek(span.start)
        self._items = []
        while len(self._items) < len(span) and (item := self._next(epochs)) is not _END:
            self._items.append(item)
        if self._position == 0:
            raise BadInput(f"The data of {self._name!r} is empty.")
        self._span = span[: len(self._items)]
        return self._span

    def load(self, span: range) -> Any:
        items = self._items[span.start - self._span.start : span.stop - self._span.start]
        if self.batched and not self._collate:
            return items[0]
        seed_generators(key(self._seed, self._name, "collate", span.start))
        return (self._collate or batches.stack)(items[0] if self.batched else items)

    def fetch(self, request: Request) -> list[Any]:
        return [self.load(request.micro(number)) for number in request.mine]

    def peek(self) -> None:
        return None

    def prefetch(self, request: Request) -> None:
        """Reading ahead would put the iterable's own state ahead of the checkpoint."""

    def close(self) -> None:
        self._iterator, self._ahead = None, []

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self._is_guess:
            state["batched"] = None if callable(self._batched) else self._batched
        if self._stateful or self._from_datasets:
            state |= {"position": self._position, "epoch": self.passes, "first": self._first}
        if self._stateful:
            state["data"] = self._state_before_ahead if self._ahead else self._data.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._is_guess and (batched := state.get("batched", False)) is not None:
            self._batched = batched
        # Version 0.1.0 did not save "first".
        if "position" not in state or (self._from_datasets and "first" not in state):
            return
        self._iterator, self._ahead = None, []
        self.passes, self._first = state["epoch"], state.get("first", -1)
        if self._stateful and "data" in state:
            self._position = state["position"]
            self._set_epoch()  # first, as it may move the data back to its start
            self._data.load_state_dict(state["data"])
        else:
            self._position = self._first

    def _seek(self, position: int) -> None:
        if position < self._position:
            if isinstance(self._data, Iterator):
                raise BadInput(f"The data of {self._name!r} is an iterator, so it cannot go back.")
            self.close()
            self._position = self._first = self.passes = 0
        in_memory = isinstance(getattr(self._data, "dataset", None), list | tuple)
        if position > self._position and not (self._stateful or in_memory):
            why = "Give the iterable state_dict and load_state_dict to resume at once."
            if self._from_datasets:
                why = "The state that datasets saves leaves out some, such as a shuffle buffer."
            console.warn(
                f"Replaying {position - self._position:,} items of {self._name!r} to reach its "
                f"place. {why}"
            )
        while self._position < position and self._next(None) is not _END:
            heartbeat.pulse()

    def _is_used_up(self, epochs: float | None) -> bool:
        return epochs is not None and self.size is None and self.passes >= epochs

    def _next(self, epochs: float | None) -> Any:
        for _ in range(2):  # the rest of this pass, else the start of the next
            if self._is_used_up(epochs):
                break
            if self._look_ahead():
                self._position += 1
                return self._ahead.pop()
        return _END

    def _look_ahead(self) -> bool:
        """Read the next item of this pass into `_ahead`, or end the pass."""
        if self._ahead:
            return True
        seed_generators(key(self._seed, self._name, self._position))
        if self._iterator is None:
            if self._position == self._first:
                self._set_epoch()
            self._iterator = iter(self._data)
        if (item := next(self._iterator, _END)) is not _END:
            self._ahead.append(item)
            return True
        self._iterator = None
        if self._position > self._first:  # a pass with nothing in it does not count
            self.passes, self._first = self.passes + 1, self._position
        return False

    def _set_epoch(self) -> None:
        for set_epoch in self._setters:
            set_epoch(self.passes)


def _epoch_setters(data: Any) -> list[Callable[[int], object]]:
    parts = [data]
    if isinstance(data, DataLoader):
        inner = getattr(data.batch_sampler, "sampler", None)
        parts += [data.dataset, data.sampler, data.batch_sampler, inner]
    return [p.set_epoch for p in {id(p): p for p in parts}.values() if hasattr(p, "set_epoch")]


def _is_from_datasets(data: Any) -> bool:
    """Each pass over one of Hugging Face's streams depends only on its number."""
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Only private attributes tell. Should they move, the answer is yes, which is slow but safe."""
    if not hasattr(stream, "_ex_iterable"):
        return True
    waiting = [stream._ex_iterable]
    while waiting:
        if hasattr(stage := waiting.pop(), "buffer_size"):
            return True
        waiting += getattr(stage, "ex_iterables", ())
        waiting += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return False

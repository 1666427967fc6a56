"""Data that can only be read in order. Every rank reads all of it and keeps its share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from steadyrun.base import console, heartbeat
from steadyrun.base.seeds import key
from steadyrun.data import batches
from steadyrun.data.request import Request
from steadyrun.errors import BadInput
from steadyrun.runtime.devices import seed_generators

_END = object()


class Stream:
    def __init__(
        self,
        data: Any,
        collate: batches.Collate | None,
        seed: int,
        name: str,
        *,
        batched: bool = False,
    ) -> None:
        self.batched = batched
        self.size: int | None = None
        with contextlib.suppress(TypeError):
            self.size = len(data)
        self._data, self._collate, self._seed, self._name = data, collate, seed, name
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self._iterator: Iterator[Any] | None = None
        self._position = self._epoch = 0
        if isinstance(data, Iterator) and getattr(data, "gi_suspended", False):
            raise BadInput(f"The generator of {name!r} has been read from. Give a new one.")
        self._span = range(0)
        self._items: list[Any] = []

    def fingerprint(self) -> str:
        return "a stream"  # reading it to hash it might use it up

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
        if self.batched:
            return items[0]
        seed_generators(key(self._seed, self._name, "collate", span.start))
        return (self._collate or batches.stack)(items)

    def fetch(self, request: Request) -> list[Any]:
        return [self.load(request.micro(number)) for number in request.mine]

    def peek(self) -> None:
        return None

    def prefetch(self, request: Request) -> None:
        """LoadOptions ahead would put the iterable's own state ahead of the checkpoint."""

    def close(self) -> None:
        self._iterator = None

    def state_dict(self) -> dict[str, Any]:
        if not self._stateful:
            return {}
        return {"position": self._position, "epoch": self._epoch, "data": self._data.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._data.load_state_dict(state["data"])
            self._iterator, self._position, self._epoch = None, state["position"], state["epoch"]

    def _seek(self, position: int) -> None:
        if position < self._position:
            if isinstance(self._data, Iterator):
                raise BadInput(f"The data of {self._name!r} is an iterator, so it cannot go back.")
            self._iterator, self._position, self._epoch = None, 0, 0
        if position > self._position and not self._stateful:
            console.warn(
                f"Replaying {position - self._position:,} items of {self._name!r} to reach its "
                "place. Give the iterable state_dict and load_state_dict to resume at once."
            )
        while self._position < position and self._next(None) is not _END:
            heartbeat.pulse()

    def _next(self, epochs: float | None) -> Any:
        for _ in range(2):  # the rest of this epoch, else the start of the next
            if epochs is not None and self.size is None and self._epoch >= epochs:
                break
            seed_generators(key(self._seed, self._name, self._position))
            if self._iterator is None:
                self._iterator = iter(self._data)
            if (item := next(self._iterator, _END)) is not _END:
                self._position += 1
                return item
            self._iterator, self._epoch = None, self._epoch + 1
        return _END

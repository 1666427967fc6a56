"""What a hook is told. A hook is `hook(run, event)`; it picks out events with `isinstance`.

Later versions may add events, so a hook should ignore those that it does not know. On an event
that reaches rank 0 only, a hook must not call `run.agree` or `run.inference`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    step: int  # steps completed


@dataclass(frozen=True)
class Opening(Event):
    """On rank 0 only: the folder is locked, and nothing has been read from it yet."""


@dataclass(frozen=True)
class Start(Event):
    """The state is built or restored. The place to offer commands."""


@dataclass(frozen=True)
class Step(Event):
    """An update was made or skipped."""

    task: str
    loss: float | None  # None if skipped
    lr: float
    values: Mapping[str, float]  # the other means that the loss function returned

    @property
    def skipped(self) -> bool:
        return self.loss is None


@dataclass(frozen=True)
class Epoch(Event):
    """A pass over the data has ended with this step."""

    epoch: int  # passes completed


@dataclass(frozen=True)
class Logged(Event):
    """On rank 0 only: a row is in `metrics.jsonl`. It comes again if its step logs more later."""

    row: Mapping[str, Any]


@dataclass(frozen=True)
class Evaluated(Event):
    scores: Mapping[str, float]  # by "set/metric"
    counts: bool  # False if a timer or a command asked for it: then only report it


@dataclass(frozen=True)
class NewBest(Event):
    metric: str
    score: float


@dataclass(frozen=True)
class Saved(Event):
    """On rank 0 only: the save of `step` is on disk. When this comes depends on the clock."""


@dataclass(frozen=True)
class Commanded(Event):
    """A command is in the journal, and is about to be acknowledged."""

    name: str


@dataclass(frozen=True)
class Trouble(Event):
    """A skipped update, a rollback or a damaged checkpoint."""

    message: str


@dataclass(frozen=True)
class End(Event):
    """The last event of a start. Unless it failed, the run is saved."""

    state: Literal["finished", "stopped", "failed"]
    error: BaseException | None = None

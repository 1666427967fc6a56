"""A start that `steadyrun check` has made: it trains elsewhere, and stops or dies as told."""

import json
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from steadyrun import events
from steadyrun.base import files, launcher
from steadyrun.base.finite import finite
from steadyrun.store.folder import Location

VARIABLE = "STEADYRUN_CHECK"
NOTES = "notes.jsonl"

_FEWEST_STEPS, _MOST_STEPS = 100, 2000
_SECONDS = 15.0  # after which a start no longer waits for epochs and evaluations
_TAIL = 6  # steps after the last of those

_folders: dict[Path, Path] = {}
_begun: list[Path] = []


@dataclass(frozen=True)
class Orders:
    place: str  # for the run folders and the notes
    stop: int | None = None  # else the start decides
    score: int | None = None  # the step after which to evaluate; likewise
    save: int | None = None
    kill: int | None = None
    names: list[str] = field(default_factory=list)  # unsaved state, to be followed step by step


def orders() -> Orders | None:
    return Orders(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def folder_for(location: Location) -> Location:
    """Where to train: `location` itself, but for a start that is being checked."""
    path = files.expanded(location).absolute()
    if not (given := orders()) or path.is_relative_to(given.place):
        return location
    return _folders.setdefault(path, Path(given.place, f"run-{len(_folders)}"))


def note(kind: str, step: int, **details: Any) -> None:
    if (given := orders()) and launcher.place().rank == 0:
        with Path(given.place, NOTES).open("a") as file:
            file.write(json.dumps(finite({"kind": kind, "step": step, **details})) + "\n")


class Trial:
    """A hook that notes what happens, and tells the session when to save, score and stop."""

    def __init__(self, given: Orders, folder: Path, *, scores: bool) -> None:
        if _begun and _begun != [folder]:
            note("further", 0)  # only a script's first run is checked
            os._exit(0)
        _begun[:] = [folder]
        self.has_epochs = False
        self.more_may_follow = False  # in the same folder, as the next loop of a script does
        self._orders, self._folder, self._stop = given, folder, given.stop
        self._epochs, self._awaits_score, self._may_score = 0, scores, scores
        self._since: float | None = None

    def __call__(self, handle: object, event: events.Event) -> None:
        match event:
            case events.Start():
                note("start", event.step, folder=str(self._folder))
            case events.Step():
                self._since = self._since or time.monotonic()
                note("step", event.step, values={**event.values, "loss": event.loss})
            case events.Epoch():
                self._epochs += 1
                note("epoch", event.step)
            case events.Evaluated() if event.step:
                self._awaits_score &= not event.counts
                note("evaluation", event.step)

    def stops_at(self, step: int, agree: Callable[[bool], bool]) -> bool:
        if self._stop is None and agree(self._has_seen_enough(step)):
            self._stop = step + _TAIL
        return self._stop is not None and step >= self._stop

    def saves_at(self, step: int) -> bool:
        return step == self._orders.save

    def scores_at(self, step: int) -> bool:
        """One evaluation is asked for near the end, as the run's own may be hours away."""
        ordered = self._orders.score
        if due := self._may_score and (
            step + 2 == self._stop if ordered is None else step == ordered
        ):
            self._may_score = False
            note("asked", step)
        return due

    def is_killed_at(self, step: int) -> bool:
        """Once only, as a supervisor may start the trainer again with the same orders."""
        kill = self._orders.kill
        return kill is not None and step >= kill and not self._mark.exists()

    def kill(self, step: int) -> NoReturn:
        self._mark.touch()
        note("killed", step)
        os.kill(os.getpid(), signal.SIGKILL)
        raise AssertionError

    def end(self, step: int, ending: str) -> None:
        """Leave at once, so that the script does not export a half-trained model."""
        note("end", step, state=ending)
        if ending == "stopped" or not self.more_may_follow or step == self._stop:
            os._exit(0)

    @property
    def _mark(self) -> Path:
        return Path(self._orders.place, f"killed-{self._orders.kill}-{launcher.place().rank}")

    def _has_seen_enough(self, step: int) -> bool:
        waiting = self._awaits_score or (self.has_epochs and self._epochs < 2)
        late = self._since is not None and time.monotonic() - self._since > _SECONDS
        return late or step >= (_MOST_STEPS if waiting else _FEWEST_STEPS)

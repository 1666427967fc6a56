"""Hold the steps that a resume makes again against what the killed start had logged of them."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from steadyrun.base import console
from steadyrun.control.journal import TURNS, Entry, Journal
from steadyrun.store import metrics
from steadyrun.store.folder import Folder

Losses = dict[int, dict[str, Any]]  # by step

_NOT_EVIDENCE = re.compile(r"^(step|lr)$|time|sec|elapsed|speed|mem|_per_s|(^|_)(ms|dt|[sf]ps)$")


def evidence(row: Mapping[str, Any]) -> dict[str, Any]:
    """The losses of a row. If it has none, all that does not seem to come from the clock."""
    names = [name for name in row if not _NOT_EVIDENCE.search(name.lower())]
    losses = [name for name in names if "loss" in name.lower() and row[name] is not None]
    return {name: row[name] for name in losses or names}


def losses_after(folder: Folder, step: int) -> Losses:
    rows = filter(None, (row for _, _, row in metrics.backwards(folder.metrics)))
    later = itertools.takewhile(lambda row: row["step"] > step, rows)
    return {row["step"]: evidence(row) for row in later}


class Verifier:
    """`complain` is told of the first difference."""

    def __init__(self, journal: Journal, complain: Callable[[str], None]) -> None:
        self._journal, self._complain = journal, complain
        self._waiting: list[tuple[int, dict[str, Any]]] = []  # the next is last
        self._agreed: list[int] = []
        self._doubt: str | None = None

    def expect(self, losses: Losses) -> None:
        self._waiting = sorted(losses.items(), reverse=True)

    @property
    def next_step(self) -> int | None:
        return self._waiting[-1][0] if self._waiting else None

    def compare(self, row: Mapping[str, Any], *, last: bool = False) -> None:
        """Take the row of the step just made. With the `last`, the verdict is given in any case."""
        now = row.get("step", 0)
        while self._waiting and self._waiting[-1][0] <= now:
            step, was = self._waiting[-1]
            names = sorted(was.keys() & row.keys(), key=len) if step == now else []
            if name := next((name for name in names if was[name] != row[name]), None):
                self._doubt = f"at step {step}, {name} was {was[name]} and is now {row[name]}"
                if not last:
                    return  # the script may yet log that name again in this row
            elif names:
                self._doubt = None
                self._agreed.append(step)
            self._waiting.pop()
            if self._doubt:
                self._waiting.clear()
                self._differs(self._doubt)
        if self._agreed and (last or not self._waiting):
            count, steps = len(self._agreed), f"{self._agreed[0]} to {self._agreed[-1]}"
            which = f"{count} logged steps, {steps}," if count > 1 else f"step {self._agreed[0]}"
            console.say(f"Resume verified: {which} came out as before the kill, bit for bit.")
            self._agreed.clear()

    def _differs(self, how: str) -> None:
        agreed = f" Step {self._agreed[-1]} still agreed." if self._agreed else ""
        self._agreed.clear()
        if self._was_steered():
            return
        self._complain(
            f"This resume differs from the start that was killed: {how}.{agreed} Unless the script "
            "or its data has changed, something that training depends on is not saved. "
            "`steadyrun check -- COMMAND` looks for it."
        )

    def _was_steered(self) -> bool:
        """Whether the run has been given reason to go another way since those rows were written."""
        entries = self._journal.entries
        starts = [place for place, entry in enumerate(entries) if entry["kind"] == "start"]
        earlier, mine = entries[starts[-2] : starts[-1]], entries[starts[-1] :]
        return any(map(_turns, earlier + mine)) or any(map(_changes, mine))


def _turns(entry: Entry) -> bool:
    return entry["kind"] in TURNS or entry.get("origin") == "flag"


def _changes(entry: Entry) -> bool:
    return bool(entry.get("lasting")) and entry["origin"] != "hook"

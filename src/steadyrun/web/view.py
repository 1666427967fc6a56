"""All that the page shows of a run, as plain data."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.control.changes import SHARE, overlaid
from steadyrun.control.journal import TURNS, Entry, Journal
from steadyrun.control.status import Status, loop_variables, status
from steadyrun.errors import BadInput, Error
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder, read_toml
from steadyrun.web import comparison, samples
from steadyrun.web.changes import standing_changes
from steadyrun.web.curves import Columns, Curves, StepRange
from steadyrun.web.marks import Mark, marks

_REPORTS = "reports.jsonl"
_LONG = ("description", "initial")  # of what a start records about its model


class RunView:
    """Only reads. Any thread may call it."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name = folder, name
        self.conditions: comparison.Conditions | None = None  # as of the last `summary`
        self._curves = Curves(folder.metrics)
        self._samples: list[samples.SampleFile] = []
        self._journal = Journal(folder, read=False)
        self._journal_stamp = (0, 0)
        self._marks: list[Mark] = []
        self._awaited = not folder.holds_run
        self._lock = threading.Lock()

    def summary(self, megabytes: float) -> dict[str, Any]:
        """Look at the run again, reading no more than `megabytes` of its curves.

        A part that cannot be read is named under "problems", and the rest is still shown.
        """
        problems: list[str] = []
        current, loaded, settings, checkpoints = Status(), 1.0, {}, []
        with self._lock:
            with _noting(problems):
                current = status(self.folder.name)
            with _noting(problems):
                loaded = self._curves.refresh(megabytes)
            with _noting(problems):
                self._read_journal()
            step, entries = max(current.step, self._curves.columns.step), self._journal.entries
            with _noting(problems):
                settings = read_toml(self.folder.settings)
                self.conditions = comparison.conditions(settings, entries, step)
            with _noting(problems):
                catalog = CheckpointCatalog(self.folder)
                problems += catalog.unreadable.values()
                checkpoints = [{**vars(c), "size": console.size(c.size)} for c in catalog.listing()]
            turns = [entry for entry in entries if entry["kind"] in TURNS]
            self._samples = samples.listing(self.folder, step, turns)
            start = self._journal.last("start") or {}
            facts = {**asdict(current), "alive": current.alive}
            facts["variables"] = loop_variables(self.folder)
            if self._awaited and not entries:
                facts |= {"state": "waiting", "message": f"No run has begun in {self.folder} yet."}
                problems.clear()
            return {
                "name": self.name,
                "status": facts,
                "reach": step,
                "loaded": loaded,
                "version": [
                    self._curves.version,
                    *map(_stamp, [self.folder.journal, *self._report_files()]),
                ],
                "marks": list(map(vars, self._marks)),
                "turns": [turn["to"] for turn in turns],
                "samples": list(map(vars, self._samples)),
                "checkpoints": checkpoints,
                "notes": start.get("notes", ""),
                "settings": _in_force(settings, entries, step),
                "shares": [name for name in start.get("given", ()) if name.startswith(SHARE)],
                "loop": start.get("identity", {}).get("tasks") == [],  # a Run has at least one
                "environment": start.get("environment", {}),
                "model": {k: v for k, v in start.get("model", {}).items() if k not in _LONG},
                "problems": problems,
            }

    def curves(self, window: StepRange) -> list[dict[str, Any]]:
        """The series as of the last `summary`."""
        with self._lock:
            return [
                {"name": console.printable(name), "reported": reported, **points}
                for reported, columns in ((False, self._curves.columns), (True, self._reports()))
                for name, points in columns.thinned(window).items()
            ]

    def sample(self, name: str) -> list[dict[str, Any]]:
        for sample in self._samples:
            if sample.name == name:
                with contextlib.suppress(OSError):
                    return samples.read(self.folder, sample)
        raise BadInput(f"{self.name} has no sample {name!r}.")

    def _read_journal(self) -> None:
        if (stamp := _stamp(self.folder.journal)) != self._journal_stamp:
            self._journal = Journal(self.folder)
            self._marks, self._journal_stamp = marks(self._journal.entries), stamp

    def _report_files(self) -> list[Path]:
        evals = self.folder.evals
        return [evals / _REPORTS, *sorted(evals.glob("follow-????????.jsonl"))]

    def _reports(self) -> Columns:
        """Scores that only report: of timed, commanded and followed evaluations."""
        by_step: dict[int, metrics.Row] = {}
        journal = self._journal
        # After a kill, a new change may have led the run away from an evaluation on its branch.
        undone = {mark.step: mark.undone for mark in self._marks if mark.text == "eval"}
        for path in self._report_files():
            for row in metrics.read(path):
                step, branch = row["step"], row.get("branch", journal.branch)
                overtaken = path.name == _REPORTS and undone.get(step) and branch == journal.branch
                if not (overtaken or journal.abandons(step, branch)):
                    by_step.setdefault(step, {}).update(row)
        return Columns(by_step[step] for step in sorted(by_step))


def summaries(runs: Sequence[RunView], megabytes: float) -> list[dict[str, Any]]:
    """Each run's summary, with its values of the settings in which the runs differ."""
    found = [run.summary(megabytes / len(runs)) for run in runs]
    compared = comparison.compare([run.conditions for run in runs])
    for index, summary in enumerate(found):
        summary["differences"] = [(k, texts[index]) for k, texts in compared.differences.items()]
        summary["caveats"] = compared.warnings
    return found


def open_runs(folders: Iterable[Folder]) -> list[RunView]:
    """Each is named by as little of its path as tells it from the others."""
    distinct = {folder.path.resolve(): folder for folder in folders}
    common = os.path.commonpath([path.parent for path in distinct])
    return [RunView(folder, str(path.relative_to(common))) for path, folder in distinct.items()]


def _in_force(settings: dict[str, Any], entries: Sequence[Entry], step: int) -> dict[str, Any]:
    """The `settings` of the latest start, with the changes that have taken effect by `step`."""
    for due in standing_changes(entries).values():
        if due.step <= step:
            settings = overlaid(settings, due.command.values)
    return settings


def _stamp(path: Path) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns
    return 0, 0


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        problems.append(str(error))

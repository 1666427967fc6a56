"""All that the page shows of a run, as plain data."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.control.changes import SHARE, overlaid
from steadyrun.control.commands import pending_commands
from steadyrun.control.journal import Journal
from steadyrun.control.status import Status, status
from steadyrun.errors import BadInput, Error
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder, read_toml
from steadyrun.web import samples
from steadyrun.web.curves import Columns, Curves, StepRange
from steadyrun.web.marks import Mark, marks


class RunView:
    """Only reads. Any thread may call it."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name = folder, name
        self._curves = Curves(folder.metrics)
        self._samples: list[samples.SampleFile] = []
        self._journal: Journal | None = None
        self._journal_stamp = (0, 0)
        self._marks: list[Mark] = []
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
            with _noting(problems):
                settings = self._settings(current.step)
            with _noting(problems):
                catalog = CheckpointCatalog(self.folder)
                problems += catalog.unreadable.values()
                checkpoints = [{**vars(c), "size": console.size(c.size)} for c in catalog.listing()]
            step = max(current.step, self._curves.columns.step)
            self._samples = samples.listing(self.folder, step)
            start = (self._journal and self._journal.last("start")) or {}
            return {
                "name": self.name,
                "status": {**asdict(current), "alive": current.alive},
                "reach": step,
                "loaded": loaded,
                "version": [self._curves.version, *map(_stamp, self._report_files())],
                "marks": list(map(vars, self._marks)),
                "samples": list(map(vars, self._samples)),
                "checkpoints": checkpoints,
                "notes": start.get("notes", ""),
                "settings": settings,
                "shares": [name for name in start.get("given", ()) if name.startswith(SHARE)],
                "environment": start.get("environment", {}),
                "model": {k: v for k, v in start.get("model", {}).items() if k != "description"},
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

    def _settings(self, step: int) -> dict[str, Any]:
        """Those of the latest start, with the changes that have taken effect."""
        settings = read_toml(self.folder.settings)
        for due in pending_commands(self._journal.entries if self._journal else ()):
            if due.command.name == "set" and due.step <= step:
                settings = overlaid(settings, due.command.values)
        return settings

    def _report_files(self) -> list[Path]:
        evals = self.folder.evals
        return [evals / "reports.jsonl", *sorted(evals.glob("follow-????????.jsonl"))]

    def _reports(self) -> Columns:
        """Scores that only report: of timed, commanded and followed evaluations."""
        by_step: dict[int, metrics.Row] = {}
        journal = self._journal
        for path in self._report_files():
            for row in metrics.read(path):
                if not (
                    journal and journal.abandons(row["step"], row.get("branch", journal.branch))
                ):
                    by_step.setdefault(row["step"], {}).update(row)
        return Columns(by_step[step] for step in sorted(by_step))


def open_runs(runs: Sequence[str]) -> list[RunView]:
    """Each is named by as little of its path as tells it from the others."""
    folders = {folder.path.resolve(): folder for folder in map(Folder.existing, runs)}
    common = os.path.commonpath([path.parent for path in folders])
    return [RunView(folder, str(path.relative_to(common))) for path, folder in folders.items()]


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

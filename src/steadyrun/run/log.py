"""Each step's row of metrics, on its way to `metrics.jsonl`, TensorBoard and the terminal."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from steadyrun import files, intervals
from steadyrun.errors import BadInput
from steadyrun.run.display import Display, Reading
from steadyrun.run.update import Outcome
from steadyrun.store import metrics
from steadyrun.store.board import Board

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer

_WINDOW = 50  # steps that the rates are taken over
_SMOOTHING = 0.95
_OURS = frozenset({"step", "loss", "lr", "skipped", "grad_norm", "examples"})


class Log:
    def __init__(self, trainer: Trainer) -> None:
        self.display = Display(self.reading)
        self.longest_step = 0.0
        self._trainer = trainer
        self._outputs: tuple[metrics.MetricsFile, Board] | None = None
        self._timer = intervals.Timer()
        self._window: deque[tuple[float, int, float, str | None]] = deque(maxlen=_WINDOW)
        self._spent: Counter[str] = Counter()  # seconds since the last row, and steps
        self._clocked: dict[str, float] = {}
        self._smoothed = self._smoothed_weight = 0.0
        self._written = True

    def open(self) -> None:
        """Cut the curves back to the step that the trainer stands at."""
        folder, progress = self._trainer.folder, self._trainer.progress
        self._written, self._clocked = True, {}
        last = progress.row if progress.row_wanted else {}

        def open_outputs() -> None:
            curve = metrics.MetricsFile(folder, progress.step, last)
            curve.sync()
            self._outputs = curve, Board(folder, progress.step)

        if self._trainer.world.is_chief:
            files.persist(open_outputs, f"write {folder.metrics}")

    def timing(self, part: str) -> _Stopwatch:
        return _Stopwatch(self._spent, part)

    def record(self, outcome: Outcome, seconds: float) -> None:
        """Begin the row of a new step."""
        self.flush()
        trainer, work = self._trainer, outcome.work
        progress, interval = trainer.progress, trainer.plan.config.log_every
        if progress.row_wanted:
            progress.unlogged.clear()
        row: dict[str, Any] = {"step": work.step, "loss": None, "lr": outcome.lr}
        if outcome.skip:
            row["skipped"] = True
        else:
            row |= {
                f"loss/{k}" if k in _OURS else k: v
                for k, v in outcome.values.items()
                if k != "loss"
            }
            row |= {"loss": outcome.values["loss"], "grad_norm": outcome.norm}
            self._smoothed = _SMOOTHING * self._smoothed + row["loss"]
            self._smoothed_weight = _SMOOTHING * self._smoothed_weight + 1
        row["examples"] = work.examples_so_far
        if trainer.setup.named_tasks:
            if not outcome.skip:
                own = {f"task/{work.task}/{name}": value for name, value in outcome.values.items()}
                progress.unlogged |= metrics.finite(own)
            row |= progress.unlogged
            for name, share in work.shares.items():
                row[f"task/{name}/share"] = share
                row[f"task/{name}/examples"] = progress.examples.get(name, 0)
        progress.row, self._clocked = metrics.finite(row), {}
        progress.row_wanted = bool(
            outcome.skip
            or intervals.on_step(interval, work.step)
            or (work.step == trainer.plan.total and interval != "never")
            or self._timer.passed(interval)
        )
        progress.seconds += seconds
        self._written = False
        self._spent["steps"] += 1
        self.longest_step = max(self.longest_step * _SMOOTHING, seconds)
        self._window.append(
            (seconds, work.examples, work.count, trainer.setup.tasks[work.task].unit)
        )

    def add(self, values: Mapping[str, Any]) -> None:
        """Put more into this step's row, which is then written whatever the interval."""
        progress = self._trainer.progress
        if taken := sorted(_OURS & values.keys()):
            raise BadInput(f"The run logs {taken[0]!r} itself. Log yours under another name.")
        try:
            with torch.no_grad():
                numbers = {str(name): float(value) for name, value in values.items()}
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(f"Expected a dict of single numbers to log, not {values!r}.") from None
        progress.row = {"step": progress.step, **progress.row, **metrics.finite(numbers)}
        progress.row_wanted, self._written = True, False

    def flush(self) -> None:
        progress = self._trainer.progress
        if self._written or not progress.row_wanted:
            return
        self._written = True
        self._timer.restart()
        if self._spent["steps"] and not self._clocked:
            steps = self._spent["steps"]
            split = {
                f"time/{part}": self._spent[part] / steps for part in ("data", "compute", "save")
            }
            self._clocked = {k: float(f"{v:.4g}") for k, v in (self._rates() | split).items()}
            self._spent.clear()
        progress.row |= self._clocked
        for output in self._outputs or ():
            output.write(progress.row)

    def sync(self) -> None:
        """Called before each commit, so that a checkpoint's rows are never lost without it."""
        for output in self._outputs or ():
            output.sync()

    def reading(self) -> Reading:
        """For the display and the status. Safe to call from another thread."""
        progress, plan, rates = self._trainer.progress, self._trainer.plan, self._rates()
        left = None
        row = progress.row
        step = row.get("step", 0)  # `progress.step` runs ahead while an update is under way
        if plan.total is not None and rates:
            left = max(plan.total - step, 0) / rates["steps_per_s"]
        smoothed = self._smoothed / self._smoothed_weight if self._smoothed_weight else None
        return Reading(step, plan.total, row.get("loss"), smoothed, row.get("lr"), rates, left)

    def _rates(self) -> dict[str, float]:
        window = list(self._window)
        if not (seconds := sum(entry[0] for entry in window)):
            return {}
        totals = {"steps": float(len(window)), "examples": sum(entry[1] for entry in window)}
        for unit in {entry[3] for entry in window}:
            if unit:
                totals[unit] = sum(entry[2] for entry in window if entry[3] == unit)
        return {f"{unit}_per_s": total / seconds for unit, total in totals.items()}


class _Stopwatch:
    def __init__(self, spent: Any, part: str) -> None:
        self._spent, self._part = spent, part

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._spent[self._part] += time.perf_counter() - self._began

"""Each step's row of metrics, on its way to `metrics.jsonl`, TensorBoard and the terminal."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from steadyrun.base import files, intervals
from steadyrun.base.finite import finite
from steadyrun.errors import BadInput
from steadyrun.session.display import Display, Readout
from steadyrun.step.state import TrainState
from steadyrun.store import metrics
from steadyrun.store.folder import Folder
from steadyrun.store.tensorboard import TensorBoardWriter

_WINDOW = 50  # steps that the rates are taken over
_SMOOTHING = 0.95
RESERVED = frozenset({"step", "loss", "lr", "skipped", "grad_norm", "examples"})


class Logger:
    """`on_row` gets a copy of each row that this rank has written."""

    def __init__(
        self,
        state: TrainState,
        folder: Folder,
        *,
        writes: bool,
        on_row: Callable[[metrics.Row], None] | None = None,
    ) -> None:
        self._on_row, self._telling = on_row if writes else None, False
        self.display = Display(self.readout)
        self.longest_step = 0.0
        self._state, self._folder, self._writes = state, folder, writes
        self._outputs: tuple[metrics.MetricsFile, TensorBoardWriter] | None = None
        self._timer = intervals.Timer()
        self._window: deque[tuple[float, int, float, str | None, int]] = deque(maxlen=_WINDOW)
        self._spent: Counter[str] = Counter()  # seconds since the last row, and steps
        self._clocked: dict[str, float] = {}
        self._smoothed = self._smoothed_weight = 0.0
        self._written = True

    def open(self) -> None:
        """Cut the curves back to the step that the run stands at."""
        folder, progress = self._folder, self._state.progress
        self._written, self._clocked = True, {}
        last = progress.row if progress.row_wanted else {}

        def open_outputs() -> None:
            curve = metrics.MetricsFile(folder, progress.step, last)
            curve.sync()
            self._outputs = curve, TensorBoardWriter(folder, progress.step)

        if self._writes:
            files.retry_write(open_outputs, f"write {folder.metrics}")

    def timing(self, part: str) -> "_Stopwatch":
        return _Stopwatch(self._spent, part)

    def record(
        self,
        row: Mapping[str, Any],
        seconds: float,
        *,
        steps: int = 1,
        examples: int = 0,
        count: float = 0,
        unit: str | None = None,
        carried: Mapping[str, float] | None = None,
    ) -> None:
        """Begin the row of a new step, which took `count` of `unit` in `examples`.

        `seconds` are those of the `steps` since the last call. `carried` values stay in the
        following rows until one is written.
        """
        self.flush()
        progress, interval, step = self._state.progress, self._state.config.log_every, row["step"]
        if progress.row_wanted:
            progress.unlogged.clear()
        if carried:
            progress.unlogged |= finite(carried)
        progress.row, self._clocked = finite(row) | progress.unlogged, {}
        if (loss := progress.row.get("loss")) is not None:
            self._smoothed = _SMOOTHING * self._smoothed + loss
            self._smoothed_weight = _SMOOTHING * self._smoothed_weight + 1
        progress.row_wanted = bool(
            row.get("skipped")
            or intervals.on_step(interval, step)
            or intervals.on_epoch(interval, progress.epochs_before, progress.epochs)
            or (step == self._state.plan.total and interval != "never")
            or self._timer.passed(interval)
        )
        progress.seconds += seconds
        self._written = False
        self._spent["steps"] += steps
        self.longest_step = max(self.longest_step * _SMOOTHING**steps, seconds / steps)
        self._window.append((seconds, examples, count, unit, steps))

    def add(self, values: Mapping[str, Any], reserved: Collection[str] = RESERVED) -> None:
        """Put more into this step's row, which is then written whatever the interval."""
        progress = self._state.progress
        if self._telling:
            raise BadInput("On Logged the row is already written. Log on an earlier event.")
        if taken := sorted(values.keys() & reserved):
            raise BadInput(f"The run logs {taken[0]!r} itself. Log yours under another name.")
        try:
            with torch.no_grad():
                numbers = {str(name): float(value) for name, value in values.items()}
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(f"Expected a dict of single numbers to log, not {values!r}.") from None
        progress.row = {"step": progress.step, **progress.row, **finite(numbers)}
        progress.row_wanted, self._written = True, False

    def flush(self, *, tell: bool = True) -> None:
        progress = self._state.progress
        if self._written or not progress.row_wanted:
            return
        self._written = True
        self._timer.restart()
        if self._spent["steps"] and not self._clocked:
            steps = self._spent["steps"]
            parts = ("data", "compute", "save") if "compute" in self._spent else ()  # not in a Loop
            split = {f"time/{part}": self._spent[part] / steps for part in parts}
            self._clocked = {k: float(f"{v:.4g}") for k, v in (self._rates() | split).items()}
            self._spent.clear()
        progress.row |= self._clocked
        for output in self._outputs or ():
            output.write(progress.row)
        if tell and self._on_row:
            self._telling = True
            try:
                self._on_row(dict(progress.row))
            finally:
                self._telling = False

    def sync(self) -> None:
        """Called before each commit, so that a checkpoint's rows are never lost without it."""
        for output in self._outputs or ():
            output.sync()

    def readout(self) -> Readout:
        """For the display and the status. Safe to call from another thread."""
        progress, plan, rates = self._state.progress, self._state.plan, self._rates()
        left = None
        row = progress.row
        step = row.get("step", 0)  # `progress.step` runs ahead while an update is under way
        if plan.total is not None and rates:
            left = max(plan.total - step, 0) / rates["steps_per_s"]
        smoothed = self._smoothed / self._smoothed_weight if self._smoothed_weight else None
        return Readout(step, plan.total, row.get("loss"), smoothed, row.get("lr"), rates, left)

    def _rates(self) -> dict[str, float]:
        if not (window := list(self._window)):
            return {}
        times, examples, counts, units, steps = zip(*window, strict=True)
        if not (seconds := sum(times)):
            return {}
        totals = {"steps": sum(steps), **({"examples": sum(examples)} if any(examples) else {})}
        for unit in filter(None, set(units)):
            totals[unit] = sum(n for n, its in zip(counts, units, strict=True) if its == unit)
        return {f"{unit}_per_s": total / seconds for unit, total in totals.items()}


class _Stopwatch:
    def __init__(self, spent: Any, part: str) -> None:
        self._spent, self._part = spent, part

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._spent[self._part] += time.perf_counter() - self._began

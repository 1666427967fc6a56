"""What the script logs, on its way into the session's rows."""

import math
import time
from collections.abc import Mapping, Set
from typing import Any

import torch

from steadyrun import events
from steadyrun.errors import BadInput
from steadyrun.session.session import Session

Values = dict[str, Any]  # numbers, and tensors that are still on their device


def take(values: Mapping[str, Any], into: Values) -> bool:
    """Copy `values` without waiting for a device. False if one is seen not to be finite."""
    if "step" in values:
        raise BadInput("The loop logs 'step' itself. Log yours under another name.")
    total = 0.0
    try:
        for name, value in values.items():
            if not isinstance(value, torch.Tensor):
                into[name] = number = float(value)
            elif value.is_cpu:
                into[name] = number = float(value.item())
            else:
                into[name], number = value.detach().reshape(()).clone(), 0.0
            total += number
    except (TypeError, ValueError, RuntimeError):
        raise BadInput(f"Expected a single number to log as {name}, not {value!r}.") from None
    return math.isfinite(total)


def _numbers(values: Values) -> dict[str, float]:
    return {str(name): float(value) for name, value in values.items()}


class Rows:
    """Most steps are never recorded. The next one that is stands for them in the rates."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.written: dict[str, int] = {}  # the last step at which each name had a row
        self._troubled = False
        self._held: list[tuple[int, Values, float | None, float]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def hold(self, step: int, values: Values, lr: float | None) -> None:
        """Keep a row until the next `record`. Several in a run cost far less than each alone."""
        self._held.append((step, values, lr, time.perf_counter()))

    def record(self, step: int, values: Values, lr: float | None, rare: Set[str]) -> None:
        """Begin the row of `step`. `rare` has the names that the step before did not log.

        Such a name might never meet the interval, so it gets a row of its own at that pace.
        """
        held, self._held = self._held, []
        for row in held:
            self._begin(*row)
        if step != self._session.state.step:
            self._begin(step, values, lr, None, rare)

    def add(self, values: Values) -> None:
        """Put what was logged outside a step into the row of the last one."""
        numbers = _numbers(values)
        self._session.logger.add(numbers, reserved=())
        self._report(numbers)

    def _begin(
        self,
        step: int,
        values: Values,
        lr: float | None,
        ended: float | None,
        rare: Set[str] = frozenset(),
    ) -> None:
        session, progress = self._session, self._session.state.progress
        if (
            progress.step == 1
            and progress.row.keys() - values.keys() - {"step", "lr"}
            and not progress.row_wanted
        ):
            self._want()  # only now is it known that the first step logged something rare
        steps, progress.step = step - progress.step, step
        progress.epochs_before = progress.epochs
        numbers, now = _numbers(values), ended or time.perf_counter()
        row = {"step": step, **({} if lr is None else {"lr": lr}), **numbers}
        session.logger.record(row, now - self._since, steps=steps)
        self._since = now
        session.verifier.compare(progress.row)
        interval = session.state.config.log_every
        since = step - interval if isinstance(interval, int) else step
        if step > 1 and any(self.written.get(name, since) <= since for name in rare):
            self._want()
        if progress.row_wanted:
            self.written |= dict.fromkeys(values, step)
        self._report(numbers)
        if session.hooks.named:
            losses = (value for name, value in numbers.items() if "loss" in name.lower())
            loss = numbers.get("loss", next(losses, math.nan))
            others = {name: value for name, value in numbers.items() if name != "loss"}
            session.hooks.emit(events.Step(step, "train", loss, row.get("lr", 0.0), others))

    def _want(self) -> None:
        if self._session.state.config.log_every != "never":
            self._session.logger.add({})

    def _report(self, numbers: Mapping[str, float]) -> None:
        """Once for each spell of values that are not finite."""
        session = self._session
        bad = [f"{name} is {value}" for name, value in numbers.items() if not math.isfinite(value)]
        if bad and not self._troubled:
            self._want()
            session.hooks.trouble(
                f"Step {session.state.step}: {bad[0]}. The loop goes on, and weights that are not "
                "finite will not be saved."
            )
        self._troubled = bool(bad)

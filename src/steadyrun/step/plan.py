"""The settings in force, and the learning rate as a pure function of them and the step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from steadyrun.base import intervals
from steadyrun.config import ORDERED_PARTS, Config, needs_total
from steadyrun.control.changes import LENGTH, LIVE, SHARE
from steadyrun.errors import BadInput, unknown
from steadyrun.step.progress import Progress

FUNCTION = "function"  # recorded in place of a schedule or share that only the script has


@dataclass(frozen=True)
class Plan:
    config: Config
    shares: Mapping[str, float | str]
    epoch: int | None  # positions in one pass over every task's data
    # Positions per step under given settings, or None where the batch size says.
    stride: Callable[[Config], int | None] | None
    total: int | None = None  # None for no known end
    # A new total plans the rest again: the decay starts over from `level` at step `origin`.
    origin: int = 0
    level: float = 1.0
    own_scheduler: bool = False  # the script sets the rate itself

    @property
    def position_limit(self) -> int | None:
        if self.config.epochs is None or self.epoch is None:
            return None
        return max(round(self.config.epochs * self.epoch), 1)

    def rate(self, completed: int) -> float:
        """The learning rate of the update that follows `completed` steps."""
        config, peak = self.config, self.config.lr or 0.0
        if callable(config.schedule):
            rate = peak * _checked(config.schedule(completed))
        elif config.schedule == "constant":
            rate = peak
        else:
            floor = min(config.min_lr, peak)
            rate = floor + (peak - floor) * self._height(completed)
        return rate * (completed + 1) / config.warmup if completed < config.warmup else rate

    def recorded(self) -> dict[str, Any]:
        """The live settings, as JSON."""
        values = {name: getattr(self.config, name) for name in LIVE}
        values |= {SHARE + task: share for task, share in self.shares.items()}
        return {name: FUNCTION if callable(value) else value for name, value in values.items()}

    def changed(self, values: Mapping[str, Any], progress: Progress, given: Config) -> "Plan":
        """The plan after a `set`. `given` is this start's config, which has any function."""
        new = self._with(values, given).measured(progress)
        if self.stride and values.keys() & {"batch_size", "micro_batch_size"}:
            self.stride(new.config)  # which refuses a size that ready-made batches cannot fill
        if (new.config.schedule, new.config.period) != (self.config.schedule, self.config.period):
            return replace(new, origin=0, level=1.0)
        if new.total == self.total or not needs_total(new.config):
            return new
        ended = self.total is not None and progress.step >= self.total
        # A finished decay has no rate left to go on from, unless a new one comes with the total.
        level = self._height(max(progress.step - 1, 0) if ended else progress.step)
        return replace(new, origin=progress.step, level=1.0 if ended and "lr" in values else level)

    def measured(self, progress: Progress) -> "Plan":
        """The plan with its total worked out."""
        config, total = self.config, None
        if config.steps is None and config.epochs is None:
            raise BadInput('Say how long to train: give steps (a number, or "forever") or epochs.')
        if isinstance(config.steps, int):
            total = config.steps
        elif (limit := self.position_limit) is not None:
            left = max(limit - progress.positions, 0)
            stride = self.stride(config) if self.stride else None
            total = progress.step + math.ceil(left / (stride or config.batch_size or 1))
        elif needs_total(config):
            raise BadInput(
                f"The schedule {config.schedule} needs a total, and the data has no length. "
                "Give steps instead of epochs."
            )
        if all(share == 0 for share in self.shares.values()):
            raise BadInput("Expected at least one task with a share above 0.")
        if math.isinf(sum(s for s in self.shares.values() if not isinstance(s, str))):
            raise BadInput("The shares are too large to add up. Only their ratios count.")
        for name in ("eval_every", "save_every", "keep_every", "log_every"):
            if self.epoch is None and (intervals.epochs(getattr(config, name)) or 0) % 1:
                raise BadInput(
                    f"{name} is {getattr(config, name)}, and the data has no length. "
                    "Give whole epochs, or steps."
                )
        return replace(self, total=total)

    def state(self) -> dict[str, Any]:
        curve = {"total": self.total, "origin": self.origin, "level": self.level}
        return {"values": self.recorded(), **curve}

    def restored(self, state: Mapping[str, Any], progress: Progress, given: Config) -> "Plan":
        plan = replace(
            self._with(state["values"], given), origin=state["origin"], level=state["level"]
        )
        return plan.measured(progress)  # a fork may have epochs of another size

    def _with(self, values: Mapping[str, Any], given: Config) -> "Plan":
        shares, fields = dict(self.shares), {}
        for name, value in values.items():
            if not name.startswith(SHARE):
                fields[name] = getattr(given, name) if value == FUNCTION else value
            elif (task := name.removeprefix(SHARE)) in shares:
                shares[task] = value
            else:
                raise unknown("task", task, shares)
        if fields.keys() & LENGTH:
            fields = dict.fromkeys(LENGTH) | fields
        return replace(self, config=replace(self.config, **fields), shares=shares)

    def _height(self, completed: int) -> float:
        """Where the rate stands between its floor (0) and its peak (1)."""
        config, total = self.config, self.total or 0
        start = max(config.warmup, self.origin)
        if config.schedule == "wsd":
            start = max(start, round(total * (1 - config.decay_fraction)))
        elapsed = max(completed - start, 0)
        if config.schedule == "cosine-restarts":
            return _cosine(_through_cycle(elapsed, config.period or 1, config.period_growth))
        if config.schedule == "exponential" and config.period:
            return math.pow(config.decay_rate, elapsed / config.period)
        through = min(elapsed / max(total - start, 1), 1.0)
        if config.schedule == "exponential":
            return self.level * math.pow(config.decay_rate / self.level, through)
        return self.level * (_cosine(through) if config.schedule == "cosine" else 1 - through)


def micro_batch_size(config: Config, ranks: int, batch_size: int | None = None) -> int:
    batch_size = batch_size or config.batch_size or 1
    if config.parallel == "ordered":
        ranks = ORDERED_PARTS
    return min(config.micro_batch_size or math.ceil(batch_size / ranks), batch_size)


def _cosine(through: float) -> float:
    return (1 + math.cos(math.pi * through)) / 2


def _through_cycle(elapsed: float, period: float, growth: float) -> float:
    if growth == 1:
        return elapsed % period / period
    while elapsed >= period:
        elapsed, period = elapsed - period, period * growth
    return elapsed / period


def _checked(factor: Any) -> float:
    try:
        if 0 <= float(factor) < math.inf:
            return float(factor)
    except (TypeError, ValueError):
        pass
    raise BadInput(f"The schedule returned {factor!r}. Expected a factor for lr, zero or more.")

"""Schedules for `Task(share=...)`. Any function of the number of completed steps is one.

Shares are relative: each step goes to a task with a chance in proportion to its share.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from steadyrun.errors import BadInput

__all__ = ["Adaptive", "moving", "piecewise", "round_robin", "sequential", "sigmoid"]

# A `steadyrun.Task`, whose module imports this one.
_Task = TypeVar("_Task", bound=Any)


def moving(start: float, end: float, rate: float) -> Callable[[int], float]:
    """`end + (start - end) * exp(-rate * step)`."""
    return lambda step: end + (start - end) * math.exp(-rate * step)


def sigmoid(start: float, end: float, middle: float, width: float) -> Callable[[int], float]:
    """From `start` to `end` along the logistic curve of `(step - middle) / width`."""
    return lambda step: start + (end - start) * (1 + math.tanh((step - middle) / width / 2)) / 2


def piecewise(levels: Mapping[int, float]) -> Callable[[int], float]:
    """Each level holds from its step to the next one's; the share is 0 before the first."""
    steps = sorted(levels)
    values = [0.0, *(levels[step] for step in steps)]
    return lambda step: values[bisect.bisect_right(steps, step)]


def round_robin(tasks: Mapping[str, _Task]) -> dict[str, _Task]:
    """The same tasks, taking one step each in turn."""

    def turn(number: int) -> Callable[[int], float]:
        return lambda step: float(step % len(tasks) == number)

    return {name: replace(tasks[name], share=turn(number)) for number, name in enumerate(tasks)}


def sequential(tasks: Mapping[str, _Task], steps: Mapping[str, int]) -> dict[str, _Task]:
    """The same tasks, one after another for their `steps`. The last goes on to the end."""
    scheduled, start = {}, 0
    for number, (name, task) in enumerate(tasks.items(), 1):
        levels = {start: 1.0}
        if number < len(tasks):
            if name not in steps:
                raise BadInput(f"Expected a number of steps for the task {name!r}.")
            start += steps[name]
            levels[start] = 0.0
        scheduled[name] = replace(task, share=piecewise(levels))
    return scheduled


@dataclass(frozen=True)
class Adaptive:
    """`1 + epsilon - min(1, score / expected) ** alpha`: more steps for a task that lags.

    `metric` names a score, higher for better, of the last evaluation scheduled by step.
    """

    metric: str
    expected: float
    alpha: float = 1.0
    epsilon: float = 0.05

    def __post_init__(self) -> None:
        if not self.expected > 0:
            raise BadInput(f"Expected a positive score to aim for, not {self.expected!r}.")

    def _share(self, score: float | None) -> float:
        reached = min(1.0, max(score or 0.0, 0.0) / self.expected)
        return 1 + self.epsilon - math.pow(reached, self.alpha)

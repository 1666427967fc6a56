"""Tell a bad step from a noisy one, and a lasting trouble from a bad step."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

from steadyrun.config import Config

_WINDOW = 200  # healthy losses remembered for each task
_RECENT = 10  # of which these give the present level; also the fewest to judge by
_ABOVE_WORST = 1.5
_DEVIATIONS = 4
_GROWTH_INTERVAL = 2000


@dataclass
class Guard:
    windows: dict[str, list[float]] = field(default_factory=dict)
    untrained: dict[str, float] = field(default_factory=dict)  # each task's first level of loss
    skips: list[int] = field(default_factory=list)  # the recent ones
    anchor: int = 0  # where a rollback goes
    candidate: int = 0  # the latest anchor; it is trusted once a calm step follows it
    tries: int = 0  # rollbacks spent on the present trouble
    trouble: int = 0  # the furthest step that it has been met at

    def is_spike(self, task: str, loss: float, factor: float) -> bool:
        """Small batches and fitted models give wild ratios, so a spike has to pass every test."""
        window = self.windows.get(task, [])
        if not factor or task not in self.untrained or loss <= self.untrained[task]:
            return False
        if loss <= _ABOVE_WORST * max(window):
            return False
        logs = [math.log(max(value, 1e-30)) for value in window]
        # Differences between neighbours measure the noise and leave out the trend.
        noise = statistics.pstdev([b - a for a, b in itertools.pairwise(logs)]) / math.sqrt(2)
        jump = math.log(loss) - statistics.median(logs[-_RECENT:])
        return jump > max(math.log(factor), _DEVIATIONS * noise)

    def record_healthy(self, step: int, task: str, loss: float, config: Config) -> None:
        window = self.windows.setdefault(task, [])
        window.append(abs(loss))
        del window[:-_WINDOW]
        if len(window) == _RECENT:
            self.untrained[task] = statistics.median(window)
        self._forget_old_skips(step, config)
        if not self.skips:
            self.anchor = self.candidate
            if self.anchor > self.trouble:
                self.tries = 0

    def record_skip(self, step: int, config: Config) -> bool:
        """True if the trouble has lasted: at least half of the recent steps were skipped."""
        self.skips.append(step)
        self._forget_old_skips(step, config)
        return len(self.skips) >= config.max_skips

    def _forget_old_skips(self, step: int, config: Config) -> None:
        while self.skips and self.skips[0] <= step - 2 * config.max_skips:
            del self.skips[0]


@dataclass
class LossScale:
    """Lifts fp16 gradients clear of zero. `GradScaler` would read from the device once more."""

    scale: float = 2.0**16
    calm_steps: int = 0

    def record(self, overflowed: bool) -> None:
        self.calm_steps = 0 if overflowed else (self.calm_steps + 1) % _GROWTH_INTERVAL
        if self.calm_steps == 0:
            self.scale *= 0.5 if overflowed else 2.0

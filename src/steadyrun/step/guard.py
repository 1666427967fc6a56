"""Tell divergence from data, and a lasting trouble from a bad step.

A rare class, a heavy tail or a new term can raise one step's loss a thousandfold on a healthy run,
and nothing in that step tells it from a fault. So finite losses are trained on unless they are
absurd, and divergence is told by where the loss goes afterwards.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from steadyrun.config import Config

_RECENT = 10  # losses whose median is the present level; also the fewest to judge by
_WINDOW = 30  # losses and rates remembered
_LEAST_SCALE = 1.0  # near zero any ratio can occur
_RECURRING = 3  # spikes, with calm between them, after which such losses count as data
_MEASURE_EVERY = 100  # steps between looks at the size of the weights
_SWOLLEN = 3  # times that size
_GROWTH_INTERVAL = 2000


@dataclass
class Guard:
    windows: dict[str, list[float]] = field(default_factory=dict)  # each task's latest losses
    # The highest level at which each task's loss has stayed or fallen; at first the untrained one.
    untrained: dict[str, float] = field(default_factory=dict)
    skips: list[int] = field(default_factory=list)  # the recent bad steps, skipped or not
    anchor: int = 0  # where a rollback goes
    candidate: int = 0  # the latest anchor; it is trusted once a calm step follows it
    tries: int = 0  # rollbacks spent on the present trouble
    trouble: int = 0  # the furthest step that it has been met at
    worst: dict[str, float] = field(default_factory=dict)  # of the losses that count as data
    spikes: dict[str, list[float]] = field(default_factory=dict)  # that came out of calm
    rates: list[float] = field(default_factory=list)  # the latest learning rates
    onsets: dict[str, float] = field(default_factory=dict)  # the loss at which a rise was seen
    weight_norm: float = 0.0  # at a recent calm step
    spiking: bool = False  # the last step was a spike

    def is_spike(self, task: str, loss: float, factor: float) -> bool:
        """Whether `loss` is absurd: `factor` to the fourth power times the worst there has been."""
        if not factor or task not in self.untrained:
            return False
        worst = max(self.worst.get(task, 0.0), *self.windows[task], _LEAST_SCALE)
        return loss > worst * factor * factor * factor * factor

    def record_spike(self, task: str, loss: float) -> None:
        if not self.spiking:
            self.spikes.setdefault(task, []).append(loss)
        self.spiking = True

    def record_healthy(
        self,
        step: int,
        task: str,
        loss: float,
        config: Config,
        rate: float = 0.0,
        weight_norm: Callable[[], float] = lambda: 0.0,
    ) -> bool:
        """Take in a loss that was trained on. False if the task's level has blown up."""
        window, factor = self.windows.setdefault(task, []), config.spike_factor
        for recent, value in ((window, loss), (self.rates, rate)):
            recent.append(value)
            del recent[:-_WINDOW]
        self._note_size(task, abs(loss))
        level = statistics.median_low(window[-_RECENT:])
        if len(window) == _RECENT:
            self.untrained[task] = abs(level)
        high = factor * max(self.untrained.get(task, 0.0), _LEAST_SCALE)
        is_judged = bool(factor) and task in self.untrained
        if is_judged and level > high:
            onset = self.onsets.setdefault(task, max(window[-_RECENT:]))
            # A rise that then stays or falls comes from the data, unless there is another cause.
            if rate > factor * min(self.rates):
                return False
            if level > high * factor * factor and (
                level > factor * onset or weight_norm() > _SWOLLEN * self.weight_norm > 0
            ):
                return False
        else:
            self.onsets.pop(task, None)

        self._forget_old_skips(step, config)
        if self.skips:
            return True
        if len(window) == _WINDOW and level <= statistics.median_low(window[:_RECENT]):
            self.untrained[task] = max(self.untrained[task], abs(level))
        if not is_judged or max(level, loss) <= high:
            if factor and (step == _RECENT or step % _MEASURE_EVERY == 0):
                norm = weight_norm()  # a parameter may be a mask of -inf
                self.weight_norm = norm if math.isfinite(norm) else 0.0
            self.anchor = self.candidate
            if self.anchor > self.trouble:
                self.tries = 0
        return True

    def record_skip(self, step: int, config: Config) -> bool:
        """Note a bad step. True if the trouble has lasted: half of the recent steps were bad."""
        self.skips.append(step)
        self._forget_old_skips(step, config)
        return len(self.skips) >= config.max_skips

    def _note_size(self, task: str, size: float) -> None:
        self.spiking = False
        if len(self.spikes.get(task, ())) >= _RECURRING:
            size = max(size, *self.spikes.pop(task))
        self.worst[task] = max(self.worst.get(task, 0.0), size)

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

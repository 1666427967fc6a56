"""When a run is evaluated, and what follows from its scores."""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from steadyrun import events
from steadyrun.base import console, files, intervals
from steadyrun.base.finite import finite
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, unknown
from steadyrun.step.evaluator import Evaluator
from steadyrun.step.module import TrainModule
from steadyrun.step.plan import micro_batch_size
from steadyrun.step.state import TrainState
from steadyrun.step.task import Eval
from steadyrun.store import metrics
from steadyrun.store.folder import Folder

_SHARE_OF_TIME = 0.05
_PASSES_PER_STEP = 3  # a step costs about three forward passes
_SMALL_MODEL = 1_000_000


class Validator:
    """`needed` names the scores that adaptive shares follow. `log` adds scores to the curve."""

    def __init__(
        self,
        evals: Mapping[str, Eval],
        needed: Collection[str],
        state: TrainState,
        module: TrainModule,
        journal: Journal,
        folder: Folder,
        *,
        log: Callable[[Mapping[str, float]], None],
        emit: Callable[[events.Event], None],
        stopping: Callable[[], bool],
        wait_for_copy: Callable[[], None],
    ) -> None:
        config = state.given
        self.evaluators = [Evaluator(k, spec, config.seed, config) for k, spec in evals.items()]
        self._needed, self._state, self._module = needed, state, module
        self._journal, self._folder, self._log, self._emit = journal, folder, log, emit
        self._stopping, self._wait_for_copy = stopping, wait_for_copy
        self._timer = intervals.Timer()
        self._last_step: int | None = None  # of the last evaluation, whether or not it counted
        if self.evaluators and intervals.is_time(config.eval_every):
            console.say(
                "Evaluations by time only report: just the first and the last count toward the "
                "best weights and the patience."
            )

    def read_as_legacy(self) -> None:
        """For a run begun by version 0.1.0, whose scores must stay comparable."""
        config = self._state.given
        self.evaluators = [
            Evaluator(old.name, old.spec, config.seed, config, legacy=True)
            for old in self.evaluators
        ]

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        return {evaluator.name: evaluator.fingerprint() for evaluator in self.evaluators}

    def default_interval(self, batch_size: int, parameters: int) -> int:
        """Steps between evaluations, from sizes alone: a timing would reach the best weights."""
        examples = sum(evaluator.size or 10_000 for evaluator in self.evaluators)
        steps = examples / _PASSES_PER_STEP / batch_size / _SHARE_OF_TIME
        # For a small model the fixed costs, and saving the best weights, count for more.
        steps = max(steps, 100 if parameters < _SMALL_MODEL else 20)
        unit = 10 ** math.floor(math.log10(steps))
        return next(int(unit * factor) for factor in (1, 2, 5, 10) if unit * factor >= steps)

    @property
    def due(self) -> bool:
        state, step = self._state, self._state.step
        if not self.evaluators or state.progress.scored == step:
            return False
        return step == 0 or state.finished or state.is_due(state.config.eval_every)

    @property
    def report_due(self) -> bool:
        if not self.evaluators or self._last_step == self._state.step:
            return False
        return self._timer.passed(self._state.config.eval_every)

    def score_if_due(self) -> bool:
        """Make an evaluation that counts, and return whether its score is the best yet.

        One that a signal cuts short is made again on resume.
        """
        if not self.due or (scores := self._score()) is None:
            return False
        state, step = self._state, self._state.step
        progress, config, best = state.progress, state.config, state.best
        progress.scored, progress.scores = step, finite(scores)
        for metric in self._needed:
            if metric not in scores:
                raise unknown("metric for an adaptive share", metric, scores)
        improved = best.observe(step, progress.scores, config, self.fingerprints)
        state.unsaved = True
        self._log(scores)
        self._show(scores, " (best)" if improved and step else "")
        if not (step or config.best or best.goal):
            console.say("There is no val/loss, so no best weights are kept. Name a score as best.")
        self._emit(events.Evaluated(step, scores, counts=True))
        if improved:
            self._journal.decide("best", step, metric=best.metric, score=scores[best.metric])
            self._emit(events.NewBest(step, best.metric, scores[best.metric]))
        if best.out_of_patience(config):
            self._journal.decide("patience", step, best=best.step)
        return improved

    def report(self) -> str:
        """An evaluation that the clock or a command asked for. It changes nothing in the run."""
        if not self.evaluators:
            raise BadInput("This run has no evaluation set.")
        if (scores := self._score()) is None:
            return "Cut short: the run is stopping."
        step, path = self._state.step, self._folder.evals / "reports.jsonl"
        if self._journal.writes:
            row = {"step": step, **scores, "branch": self._journal.branch}
            files.retry_write(lambda: metrics.append_report(path, row), f"write {path}")
        self._emit(events.Evaluated(step, scores, counts=False))
        return self._show(scores, "")

    def _score(self) -> dict[str, float] | None:
        step, config, parallel = self._state.step, self._state.config, self._module.parallel
        self._last_step, scores = step, dict[str, float]()
        size = micro_batch_size(config, parallel.world.size)
        self._wait_for_copy()
        with self._module.trying():
            for evaluator in self.evaluators:
                scored = evaluator.score(parallel, config.precision, size, self._stopping)
                if scored is None:
                    return None
                scores |= {f"{evaluator.name}/{k}": v for k, v in scored.scores.items()}
                if evaluator.spec.write and parallel.world.is_chief:
                    write_outputs(self._folder, evaluator.name, step, scored.outputs)
        self._timer.restart()
        return scores

    def _show(self, scores: Mapping[str, float], remark: str) -> str:
        line = "  ".join(f"{name} {score:.5g}" for name, score in scores.items())
        line += " (averaged weights)" if self._module.ema.tensors else ""
        console.say(f"step {self._state.step}: {line}{remark}")
        return line


def write_outputs(folder: Folder, name: str, step: int, outputs: Mapping[str, Any]) -> None:
    def lines() -> Iterator[bytes]:
        for entries in zip(*outputs.values(), strict=False):
            record = dict(zip(outputs, entries, strict=True))
            yield json.dumps(record, default=_plain).encode() + b"\n"

    def write() -> None:
        files.make_folder(folder.evals)
        files.write(path, [b"".join(lines())])

    path = folder.evals / f"{quote(name, safe='')}-{step:08}.jsonl"
    files.retry_write(write, f"write {path}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", str(value))

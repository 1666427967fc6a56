"""When a run is evaluated, and what follows from its scores."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from steadyrun import console, events, files, intervals
from steadyrun.errors import unknown
from steadyrun.folder import Folder
from steadyrun.run.evaluation import Evaluator
from steadyrun.run.feed import micro_batch_size
from steadyrun.shares import Adaptive
from steadyrun.store import metrics

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer

_SHARE_OF_TIME = 0.05
_PASSES_PER_STEP = 3  # a step costs about three forward passes
_SMALL_MODEL = 1_000_000


class Scorer:
    def __init__(self, trainer: Trainer) -> None:
        config = trainer.setup.config
        self._timer = intervals.Timer()
        self._last_step: int | None = None  # of the last evaluation, whether or not it counted
        self.evaluators = [
            Evaluator(name, spec, config.seed, config.loader_workers)
            for name, spec in trainer.setup.evals.items()
        ]
        self._trainer = trainer
        if self.evaluators and isinstance(config.eval_every, str) and config.eval_every != "never":
            console.say(
                "Evaluations by time only report: just the first and the last count toward the "
                "best weights and the patience."
            )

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
        trainer = self._trainer
        step = trainer.progress.step
        if not self.evaluators or trainer.progress.scored == step:
            return False
        return (
            step == 0 or trainer.finished or intervals.on_step(trainer.plan.config.eval_every, step)
        )

    @property
    def report_due(self) -> bool:
        trainer = self._trainer
        passed = self._timer.passed(trainer.plan.config.eval_every)
        return passed and bool(self.evaluators) and self._last_step != trainer.progress.step

    def score_if_due(self) -> None:
        """An evaluation that counts. One that a signal cuts short is made again on resume."""
        trainer = self._trainer
        if not self.due or (scores := self._score()) is None:
            return
        progress, config = trainer.progress, trainer.plan.config
        progress.scored, progress.scores = progress.step, metrics.finite(scores)
        for task in trainer.setup.tasks.values():
            if isinstance(task.share, Adaptive) and task.share.metric not in scores:
                raise unknown("metric for an adaptive share", task.share.metric, scores)
        improved = trainer.best.observe(progress.step, progress.scores, config, self.fingerprints)
        trainer.saver.changed = True
        trainer.log.add(scores)
        self._show(scores, " (best)" if improved and progress.step else "")
        if not (progress.step or config.best or trainer.best.goal):
            console.say("There is no val/loss, so no best weights are kept. Name a score as best.")
        trainer.emit(events.Evaluated(progress.step, scores, counts=True))
        if improved:
            metric, trainer.saver.new_best = trainer.best.metric, True
            trainer.journal.decide("best", progress.step, metric=metric, score=scores[metric])
            trainer.emit(events.NewBest(progress.step, metric, scores[metric]))
        if trainer.best.out_of_patience(config):
            trainer.journal.decide("patience", progress.step, best=trainer.best.step)

    def report(self) -> str:
        """An evaluation that the clock or a command asked for. It changes nothing in the run."""
        trainer = self._trainer
        if (scores := self._score()) is None:
            return "Cut short: the run is stopping."
        step, path = trainer.progress.step, trainer.folder.evals / "reports.jsonl"
        if trainer.world.is_chief:
            row = {"step": step, **scores, "branch": trainer.journal.branch}
            files.persist(lambda: metrics.append_report(path, row), f"write {path}")
        trainer.emit(events.Evaluated(step, scores, counts=False))
        return self._show(scores, "")

    def _score(self) -> dict[str, float] | None:
        trainer, scores = self._trainer, dict[str, float]()
        self._last_step = trainer.progress.step
        config, world = trainer.plan.config, trainer.world
        size = micro_batch_size(config, world.size)
        with trainer.scoring_weights():
            for evaluator in self.evaluators:
                scored = evaluator.score(trainer.parallel, config.precision, size, trainer.stopping)
                if scored is None:
                    return None
                scores |= {f"{evaluator.name}/{k}": v for k, v in scored.scores.items()}
                if evaluator.spec.write and world.is_chief:
                    write_outputs(
                        trainer.folder, evaluator.name, trainer.progress.step, scored.outputs
                    )
        self._timer.restart()
        return scores

    def _show(self, scores: Mapping[str, float], remark: str) -> str:
        trainer = self._trainer
        line = "  ".join(f"{name} {score:.5g}" for name, score in scores.items())
        line += " (averaged weights)" if trainer.average.tensors else ""
        console.say(f"step {trainer.progress.step}: {line}{remark}")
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
    files.persist(write, f"write {path}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", str(value))

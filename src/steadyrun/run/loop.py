"""The training loop."""

import time

from steadyrun import console, events, files, intervals, lifeline
from steadyrun.run import history
from steadyrun.run.trainer import Ending, Trainer
from steadyrun.run.update import Outcome

_PAUSE_SECONDS = 0.02
_CAUSES = {"non-finite": "the loss or its gradient is not finite", "spike": "the loss spiked"}


def train(trainer: Trainer) -> Ending:
    while not (ending := settle(trainer)):
        advance(trainer)
    return ending


def settle(trainer: Trainer) -> Ending | None:
    """All that happens between two steps. The checkpoint comes last, so that it holds the rest.

    Each part does nothing the second time, so after any change they are simply gone through again.
    """
    while True:
        lifeline.pulse()
        trainer.saver.announce()
        trainer.scorer.score_if_due()
        trainer.log.flush()
        if trainer.steering.obey():
            continue
        if not trainer.saver.save_if_due():
            history.roll_back(trainer, "the weights are not finite")
            continue
        trainer.steering.acknowledge()
        if (ending := trainer.ending) or not trainer.steering.paused:
            return ending
        files.pause(_PAUSE_SECONDS)


def advance(trainer: Trainer) -> None:
    """Make the next update, or as many as the device takes between two reads."""
    began = time.perf_counter()
    for _ in range(_stride(trainer)):
        with trainer.log.timing("data"):
            work = trainer.feed.take(trainer.plan, trainer.progress)
        if work is None:
            _run_out(trainer)
            break
        with trainer.log.timing("compute"):
            trainer.updater.update(work, trainer.plan, trainer.guard)
    outcomes = trainer.updater.outcomes()
    seconds = (time.perf_counter() - began) / max(len(outcomes), 1)
    for outcome in outcomes:
        if cause := conclude(trainer, outcome, seconds):
            history.roll_back(trainer, cause)
            return


def conclude(trainer: Trainer, outcome: Outcome, seconds: float) -> str | None:
    """Log a step and tell the hooks. Returns the cause if trouble has lasted too long."""
    work, config, skip = outcome.work, trainer.plan.config, outcome.skip
    values = dict(outcome.values)
    loss, lasting = values.pop("loss", 0.0), False
    trainer.log.record(outcome, seconds)
    if skip:
        trainer.journal.decide("skip", work.step, cause=skip)
    elif not outcome.spike:
        trainer.guard.record_healthy(work.step, work.task, loss, config)
    if cause := _CAUSES.get(skip or "") or (outcome.spike and _CAUSES["spike"]):
        lasting = trainer.guard.record_skip(work.step, config)
        trainer.trouble(f"Step {work.step}{' was skipped' if skip else ''}: {cause} ({loss:.4g}).")
    trainer.emit(events.Step(work.step, work.task, None if skip else loss, outcome.lr, values))
    trainer.log.display.stepped(last=work.step == trainer.plan.total)
    return f"{cause}, again and again" if lasting else None


def _stride(trainer: Trainer) -> int:
    """Steps until something needs the host."""
    if (stride := trainer.updater.stride) == 1:
        return 1
    step, config = trainer.progress.step, trainer.plan.config
    periods = (stride, config.anchor_every, config.eval_every, config.save_every, config.keep_every)
    fixed = [trainer.plan.total, *(due.step for due in trainer.steering.agenda)]
    fixed += [command["at"] for command in trainer.progress.scheduled]
    for ahead in range(step + 1, step + stride):
        if ahead in fixed or any(intervals.on_step(period, ahead) for period in periods):
            return ahead - step
    return stride


def _run_out(trainer: Trainer) -> None:
    trainer.progress.exhausted = trainer.saver.changed = True
    if trainer.plan.total is not None:
        console.warn(
            f"The data ran out after {trainer.progress.step} of {trainer.plan.total} steps."
        )

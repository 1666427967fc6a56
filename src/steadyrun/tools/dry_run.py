"""Build everything and try one step, without touching the disk."""

import time
from dataclasses import dataclass

from steadyrun.control.signals import Signals
from steadyrun.errors import BadInput
from steadyrun.restore import warm_start
from steadyrun.run.run import Run
from steadyrun.run.trainer import Trainer
from steadyrun.runtime.devices import training_switches
from steadyrun.runtime.world import World
from steadyrun.session import failures, identity
from steadyrun.step.progress import Progress

_WORTH_REPEATING = 2.0  # seconds; the first step also sets things up, which counts in a short one


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trainable: int
    examples: int | None  # in one epoch
    unit: str  # what the task counts
    per_step: float  # of that unit
    steps: int | None
    epochs: float | None
    loss: float | None
    seconds_per_step: float
    seconds: float | None
    disk_bytes: int


def estimate(run: Run) -> Estimate:
    setup = run._setup
    world = World.join(setup.config.device)
    with training_switches(setup.config, world.device):
        trainer = Trainer(setup, run, world, Signals(), time.time())
        if setup.init_from:
            warm_start.apply(setup.init_from, setup.model, frozen_too=setup.save_frozen)
        model = identity.describe_model(setup.model)
        trainer.build({})
        try:
            seconds = _step(trainer)
            outcome = trainer.module.updater.outcomes()[0]
            seconds = _step(trainer) if seconds < _WORTH_REPEATING else seconds
        except Exception as error:
            raise failures.explain(error, setup.folder, world) from None
        finally:
            trainer.feed.close()
    total, epoch, work = trainer.state.plan.total, trainer.state.plan.epoch, outcome.work
    return Estimate(
        parameters=model["parameters"],
        trainable=model["trainable"],
        examples=epoch,
        unit=setup.tasks[work.task].unit or "examples",
        per_step=work.count,
        steps=total,
        epochs=total * len(work.request.span) / epoch if total is not None and epoch else None,
        loss=outcome.values.get("loss"),
        seconds_per_step=seconds,
        seconds=None if total is None else total * seconds,
        disk_bytes=trainer.planned_bytes(),
    )


def _step(trainer: Trainer) -> float:
    began = time.perf_counter()
    if (work := trainer.feed.take(trainer.state.plan, Progress())) is None:
        raise BadInput("There is no example to train on.")
    trainer.module.updater.update(work, trainer.state)
    return time.perf_counter() - began

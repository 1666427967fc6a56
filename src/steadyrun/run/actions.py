"""What each command does. All that can be checked is checked before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from steadyrun import console
from steadyrun.control import commands
from steadyrun.control.changes import LENGTH
from steadyrun.control.commands import Command
from steadyrun.control.watcher import stacks
from steadyrun.errors import BadInput, unknown
from steadyrun.run import history, own_scheduler
from steadyrun.run.best import goal_of
from steadyrun.run.plan import Plan
from steadyrun.run.progress import Progress
from steadyrun.world import PeerLost

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer


@dataclass(frozen=True)
class Action:
    carry_out: Callable[[], str | None]  # returns what to tell the sender
    lasting: bool  # it reaches the weights, so it is applied again after a crash


def prepare(trainer: Trainer, command: Command) -> Action:
    """Raises `BadInput` for a command that must be refused."""
    if command.name == "set":
        return _set(trainer, command)
    if command.name in BUILT_IN:
        function = BUILT_IN[command.name]
        arguments = commands.bind(function, command)
        return Action(lambda: function(trainer, **arguments), lasting=False)
    if command.name not in trainer.setup.commands:
        raise unknown("command", command.name, ["set", *BUILT_IN, *trainer.setup.commands])
    offered = trainer.setup.commands[command.name]
    arguments = commands.bind(offered.function, command)
    return Action(
        lambda: _call(trainer, command.name, offered.function, arguments), offered.lasting
    )


def changed_plan(
    trainer: Trainer, plan: Plan, progress: Progress, values: Mapping[str, Any]
) -> Plan:
    """The plan after a `set`, or `BadInput`."""
    plan = plan.changed(values, progress, trainer.setup.config)
    if trainer.has_own_scheduler:
        own_scheduler.refuse_rivals(plan.config, values)
    scored_sets = {name.partition("/")[0] for name in progress.scores}
    if scored_sets >= trainer.setup.evals.keys():  # else the next evaluation tells
        goal_of(plan.config, progress.scores)
    return plan


def _set(trainer: Trainer, command: Command) -> Action:
    progress, values = trainer.progress, command.values
    plan = changed_plan(trainer, trainer.plan, progress, values)
    step, total = command.at or progress.step, values.get("steps")
    if command.origin == "send" and isinstance(total, int) and total < step:
        raise BadInput(f"steps is a total, and the run will have completed {step} by then.")

    def carry_out() -> None:
        trainer.saver.writer.wait_for_copy()
        trainer.plan, progress.exhausted = plan, False
        trainer.average.follow(plan.config.ema)
        if plan.level < 0.01 and values.keys() & LENGTH:
            console.warn(
                f"The new steps go on from a rate of {plan.rate(step):.3g}, where the schedule had "
                "brought it. For a higher one, set the schedule to constant, or give a finished "
                "run a new --lr along with its new total."
            )

    return Action(carry_out, lasting=True)


def _call(
    trainer: Trainer, name: str, function: Callable[..., object], arguments: dict[str, Any]
) -> str | None:
    """Run a user's command. If it fails on any rank, all refuse it."""
    trainer.before_user_code("command", name)
    result, failure = None, None
    try:
        result = function(trainer.handle, **arguments)
    except PeerLost:
        raise
    except BadInput as error:
        failure = str(error)
    except Exception as error:
        failure = f"{name} raised {type(error).__name__}: {error}"
    if failure := next(filter(None, trainer.world.gather(failure)), None):
        raise BadInput(failure)
    return None if result is None else str(result)


def _save(trainer: Trainer) -> None:
    trainer.saver.wanted = True


def _evaluate(trainer: Trainer) -> str:
    if not trainer.scorer.evaluators:
        raise BadInput("This run has no evaluation set.")
    return trainer.scorer.report()


def _pause(trainer: Trainer) -> None:
    trainer.steering.paused = True


def _continue(trainer: Trainer) -> None:
    trainer.steering.paused = False


def _stop(trainer: Trainer) -> None:
    trainer.steering.stopped = True


BUILT_IN: dict[str, Callable[..., str | None]] = {
    "save": _save,
    "eval": _evaluate,
    "pause": _pause,
    "continue": _continue,
    "stop": _stop,
    "rewind": history.rewind,
    "stacks": lambda trainer: stacks(),
}

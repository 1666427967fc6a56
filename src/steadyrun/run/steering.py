"""Agree on commands at a step boundary; apply, journal and answer them."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from steadyrun import console, events, files, intervals
from steadyrun.control import changes, commands
from steadyrun.control.commands import Command, Due
from steadyrun.control.inbox import Answer
from steadyrun.control.watcher import stacks
from steadyrun.errors import BadInput, unknown
from steadyrun.run import history
from steadyrun.run.best import goal_of
from steadyrun.run.setup import Offered
from steadyrun.world import PeerLost

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer

BUILT_IN = ("save", "eval", "pause", "continue", "stop", "rewind", "set", "stacks")
OUT_OF_TIME = 75  # the exit status, from sysexits.h: try again later


class Steering:
    def __init__(self, trainer: Trainer) -> None:
        self.paused = self.stopped = False
        self.exit_status: int | None = None  # set when a signal or the time limit stopped the run
        self.agenda: list[Due] = []
        self.from_hooks: list[Command] = []
        self._trainer = trainer
        self._late = False
        self._after_save: list[tuple[Command, Answer]] = []

    def open(self) -> None:
        """Line up what the journal holds beyond the state that the trainer was restored to."""
        applied = set(self._trainer.progress.applied)
        standing = commands.standing(self._trainer.journal.entries)
        self.agenda = [due for due in standing if due.command.id not in applied]
        self.from_hooks.clear()

    def obey(self) -> bool:
        """Take the commands of this boundary. True if there were any."""
        progress = self._trainer.progress
        # A replay must meet them in the same order: the hooks', the journal's, then new ones.
        inside, outside = self._exchange()
        for scheduled in [s for s in progress.scheduled if s["at"] <= progress.step]:
            progress.scheduled.remove(scheduled)
            inside.append(replace(Command(**scheduled), at=None))
        for command in inside:
            self._take(command)
        replayed = False
        while self.agenda and self.agenda[0].step <= self._trainer.progress.step:
            self._replay(self.agenda.pop(0).command)
            replayed = True
        for command in outside:
            self._receive(command)
        return bool(inside or outside or replayed)

    def acknowledge(self) -> None:
        """Answer the commands that were waiting for their checkpoint."""
        if self._after_save:
            self._trainer.saver.wait()
            for command, answer in self._after_save:
                self._answer(command, answer)
            self._after_save.clear()

    def out_of_time(self) -> bool:
        """Whether one more step and a save might pass the limit. Each start makes some headway."""
        trainer = self._trainer
        if (limit := trainer.setup.config.max_time) is None or not trainer.log.longest_step:
            return False
        # The first save held weights alone; later ones hold the optimizer's state too.
        save = trainer.saver.writer.seconds * (1 if trainer.saver.has_saved_optimizer else 3)
        margin = 1.5 * trainer.log.longest_step + 2 * save + min(intervals.seconds(limit) / 10, 2)
        # It stays true, as work that it cut short must be followed by the stop.
        self._late |= time.time() - trainer.since + margin >= intervals.seconds(limit)
        return self._late

    def _exchange(self) -> tuple[list[Command], list[Command]]:
        """What any rank has heard of: from its hooks, and from everywhere else."""
        heard = self._trainer.world.gather((self.from_hooks, self._heard()))
        self.from_hooks = []
        inside, outside = heard[0]
        for more_inside, more_outside in heard[1:]:
            inside += [command for command in more_inside if command not in inside]
            outside += [command for command in more_outside if command not in outside]
        return inside, outside

    def _heard(self) -> list[Command]:
        trainer, heard = self._trainer, []
        signals, config, saver = trainer.signals, trainer.plan.config, trainer.saver
        if signals.stop == signal.SIGINT and config.debug == "interrupt":
            signals.clear()
            trainer.debug()
        if signals.save:
            signals.save = False
            heard.append(Command("save", origin="signal"))
        if signals.stop and not self.stopped:
            heard.append(Command("stop", [128 + signals.stop], origin="signal"))
        if not self.stopped and self.out_of_time():
            heard.append(Command("stop", [OUT_OF_TIME], origin="timer"))
        if trainer.world.is_chief and not self.stopped:
            if saver.timer.passed(config.save_every) and not (saver.wanted or saver.writer.busy):
                heard.append(Command("save", origin="timer"))
            if trainer.scorer.timer.passed(config.eval_every) and self._worth_scoring():
                heard.append(Command("eval", origin="timer"))
            while trainer.watcher.arrived:
                heard.append(trainer.watcher.arrived.popleft())
        return heard

    def _worth_scoring(self) -> bool:
        scorer = self._trainer.scorer
        return bool(scorer.evaluators) and scorer.last_step != self._trainer.progress.step

    def _receive(self, command: Command) -> None:
        """Take a command from outside. A bad one is refused, and the run goes on."""
        try:
            answer = self._take(command)
        except BadInput as error:
            console.warn(f"Refused `{command}`: {error}")
            answer = Answer(None, str(error), refused=True)
        if command.origin != "send":
            return
        if command.name == "stop" and command.at is None and not answer.refused:
            self._trainer.cleanup_answers.append((command, answer))
        elif command.name == "save" and command.at is None and not answer.refused:
            self._after_save.append((command, answer))
        else:
            self._answer(command, answer)

    def _take(self, command: Command) -> Answer:
        """Apply or schedule a new command, and journal it before anyone is told."""
        trainer = self._trainer
        step = trainer.progress.step
        if command.name == "set":
            command = replace(command, values=changes.parse(command.values))
        if command.at is not None and (not isinstance(command.at, int) or command.at < step):
            raise BadInput(f"Step {command.at} has passed: the run has completed {step}.")
        action, lasting = self._prepare(command)
        later = command.at is not None
        message = f"Scheduled for step {command.at}." if later else action()
        if later and command.origin == "hook":
            trainer.progress.scheduled.append(asdict(command))
        elif later:
            due = Due(command.at or 0, command, step)
            self.agenda = sorted([*self.agenda, due], key=lambda due: due.step)
        elif lasting:
            self._note_applied(command)
            self.agenda = commands.overridden(self.agenda, command, step)
        if command.origin == "timer" and command.name != "stop":
            return Answer(step)

        details = {**asdict(command), "lasting": lasting, **({"received": step} if later else {})}
        at = command.at if command.at is not None else step
        if command.origin == "hook":
            trainer.journal.decide("command", at, **details)
        else:
            trainer.journal.append("command", at, **details)
            console.say(f"step {step}: {self._spelled(command)}")
        trainer.emit(events.Commanded(trainer.progress.step, command.name))
        return Answer(at if later else trainer.progress.step, message or "")

    def _replay(self, command: Command) -> None:
        """Apply a command that is already in the journal."""
        trainer = self._trainer
        step = trainer.progress.step
        if command.origin == "guard":
            history.pass_over(trainer, **command.values)
            self._note_applied(command)
            return
        if command.name == "set" and not command.values:
            return  # a later command has overridden all of it
        try:
            action, lasting = self._prepare(command)
            if not lasting:  # first, so that a stop is not met again on resume
                trainer.journal.append("done", step, command=command.id)
            console.say(f"step {step}: {self._spelled(command)}")
            action()
        except BadInput as error:
            console.warn(f"Cannot apply `{command}` at step {step}: {error}")
            trainer.journal.append("refused", step, command=command.id, reason=str(error))
        else:
            if lasting:
                self._note_applied(command)

    def _prepare(self, command: Command) -> tuple[Callable[[], str | None], bool]:
        """Check a command. Returns what carries it out, and whether its effect lasts."""
        trainer = self._trainer
        if command.name == "set":
            self._check_change(command)
            return lambda: self._change(command.values), True
        if command.name == "stop" and command.origin in ("signal", "timer"):
            return lambda: self._stop(*command.args), False
        offered = {**self._built_in(command), **trainer.setup.commands}
        if command.name not in offered:
            raise unknown("command", command.name, [*offered, "set"])
        function, lasting = offered[command.name].function, offered[command.name].lasting
        arguments = commands.bind(function, command)

        def act() -> str | None:
            if command.name in BUILT_IN:
                return function(trainer.handle, **arguments)  # type: ignore[return-value]
            trainer.before_user_code("command", command.name)
            result, failure = None, None
            try:
                result = function(trainer.handle, **arguments)
            except PeerLost:
                raise
            except BadInput as error:
                failure = str(error)
            except Exception as error:
                failure = f"{command.name} raised {type(error).__name__}: {error}"
            if failure := next(filter(None, trainer.world.gather(failure)), None):
                raise BadInput(failure)
            return None if result is None else str(result)

        return act, lasting

    def _built_in(self, command: Command) -> dict[str, Offered]:
        trainer = self._trainer

        def evaluate(run: object) -> str:
            if not trainer.scorer.evaluators:
                raise BadInput("This run has no evaluation set.")
            return trainer.scorer.report()

        def rewind(run: object, step: int) -> str:
            return history.rewind(trainer, step)

        functions: dict[str, Callable[..., object]] = {
            "save": lambda run: setattr(trainer.saver, "wanted", True),
            "eval": evaluate,
            "pause": lambda run: setattr(self, "paused", True),
            "continue": lambda run: setattr(self, "paused", False),
            "stop": lambda run: self._stop(None),
            "rewind": rewind,
            "stacks": lambda run: stacks(),
        }
        return {name: Offered(function, lasting=False) for name, function in functions.items()}

    def _check_change(self, command: Command) -> None:
        trainer = self._trainer
        plan = trainer.plan.changed(command.values, trainer.progress, trainer.setup.config)
        step = command.at or trainer.progress.step
        total = command.values.get("steps")
        if command.origin == "send" and isinstance(total, int) and total < step:
            raise BadInput(f"steps is a total, and the run will have completed {step} by then.")
        if trainer.progress.scored is not None or not trainer.scorer.evaluators:
            goal_of(plan.config, trainer.progress.scores)

    def _change(self, values: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.saver.writer.wait_for_copy()
        trainer.plan = trainer.plan.changed(values, trainer.progress, trainer.setup.config)
        trainer.average.follow(trainer.plan.config.ema)
        trainer.progress.exhausted = False
        if trainer.plan.level < 0.01 and values.keys() & {"steps", "epochs"}:
            rate = trainer.plan.rate(trainer.progress.step)
            console.warn(
                f"The new steps go on from a rate of {rate:.3g}, where the schedule had brought "
                "it. For a higher one, set the schedule to constant, or give a finished run a new "
                "--lr along with its new total."
            )

    def _stop(self, exit_status: int | None) -> None:
        self.stopped, self.exit_status = True, self.exit_status or exit_status

    def _note_applied(self, command: Command) -> None:
        self._trainer.saver.changed = True
        if command.origin != "hook":
            self._trainer.progress.applied.append(command.id)

    def _answer(self, command: Command, answer: Answer) -> None:
        trainer = self._trainer
        if trainer.world.is_chief:
            trainer.watcher.publish()  # so that `status` agrees with the answer
            files.persist(lambda: trainer.watcher.inbox.answer(command, answer), "answer a command")

    @staticmethod
    def _spelled(command: Command) -> str:
        if command.name == "stop" and command.args:
            with contextlib.suppress(ValueError):
                return f"{signal.Signals(command.args[0] - 128).name}: saving, then stopping"
            return "near the time limit: saving, then stopping"
        return str(command) + (f" (at step {command.at})" if command.at is not None else "")

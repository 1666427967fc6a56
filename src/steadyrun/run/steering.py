"""Agree on commands at a step boundary, and apply, journal and answer them in turn."""

from __future__ import annotations

import signal
import time
from collections import deque
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from steadyrun import console, events, files, intervals
from steadyrun.control import changes, commands
from steadyrun.control.commands import Command, Due
from steadyrun.control.inbox import Answer
from steadyrun.errors import BadInput
from steadyrun.run import actions, history

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer

OUT_OF_TIME = 75  # the exit status, from sysexits.h: try again later


class Steering:
    def __init__(self, trainer: Trainer) -> None:
        self.paused = self.stopped = False
        self.exit_status: int | None = None  # set when a signal or the time limit stopped the run
        self.agenda: list[Due] = []  # journaled, and still to come
        self.from_hooks: list[Command] = []
        self.answers_at_end: list[tuple[Command, Answer]] = []
        self._answers_after_save: list[tuple[Command, Answer]] = []
        self._arrived: deque[Command] = deque()
        self._trainer = trainer
        self._late = False

    def open(self) -> None:
        """Line up what the journal holds beyond the state that the trainer was restored to."""
        applied = set(self._trainer.progress.applied)
        standing = commands.standing(self._trainer.journal.entries)
        self.agenda = [due for due in standing if due.command.id not in applied]
        self.from_hooks.clear()

    def obey(self) -> bool:
        """Take the next command of this boundary. False if there is none.

        A replay must meet everything in the same order: a due evaluation, then the hooks' commands,
        the journal's and new ones. They go one at a time, as each may make an evaluation due.
        """
        trainer, progress = self._trainer, self._trainer.progress
        self._listen()
        if trainer.scorer.due:  # it was cut short
            return not self.stopped
        if ready := [command for command in progress.scheduled if command["at"] <= progress.step]:
            progress.scheduled.remove(ready[0])
            self._take(replace(Command(**ready[0]), at=None))
        elif self.agenda and self.agenda[0].step <= progress.step:
            self._replay(self.agenda.pop(0).command)
        elif self._arrived:
            self._receive(self._arrived.popleft())
        else:
            return False
        return True

    def acknowledge(self) -> None:
        """Answer the commands that were waiting for their checkpoint."""
        if self._answers_after_save:
            self._trainer.saver.wait()
            while self._answers_after_save:
                self._answer(*self._answers_after_save.pop(0))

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

    def _listen(self) -> None:
        """Share what any rank has heard of."""
        heard = self._trainer.world.gather(self._heard())
        news = heard[0]
        for more in heard[1:]:
            news += [command for command in more if command not in news]
        for command in news:
            if command.origin == "hook":
                self._queue_for_hook(command)
            elif command.name == "stop" and command.origin != "send":
                self._interrupt(command)
            else:
                self._arrived.append(command)

    def _heard(self) -> list[Command]:
        trainer = self._trainer
        signals, config, saver = trainer.signals, trainer.plan.config, trainer.saver
        if signals.stop == signal.SIGINT and config.debug == "interrupt":
            signals.clear()
            trainer.debug()
        heard, self.from_hooks = self.from_hooks, []
        if signals.save:
            signals.save = False
            heard.append(Command("save", origin="signal"))
        if self.stopped:
            return heard
        if signals.stop:
            heard.append(Command("stop", [128 + signals.stop], origin="signal"))
        if self.out_of_time():
            heard.append(Command("stop", [OUT_OF_TIME], origin="timer"))
        if trainer.world.is_chief and not self._arrived:
            if saver.timer.passed(config.save_every) and not (saver.wanted or saver.writer.busy):
                heard.append(Command("save", origin="timer"))
            if trainer.scorer.report_due:
                heard.append(Command("eval", origin="timer"))
            while trainer.watcher.arrived:
                heard.append(trainer.watcher.arrived.popleft())
        return heard

    def _interrupt(self, command: Command) -> None:
        if not self.stopped:
            [status], step = command.args, self._trainer.progress.step
            self.stopped, self.exit_status = True, status
            self._trainer.journal.append("command", step, **asdict(command), lasting=False)
            why = (
                "near the time limit"
                if status == OUT_OF_TIME
                else signal.Signals(status - 128).name
            )
            console.say(f"step {step}: {why}: saving, then stopping")

    def _queue_for_hook(self, command: Command) -> None:
        """The queue is saved, as a signal may come between a hook's command and its turn."""
        progress, command = self._trainer.progress, _parsed(command)
        if command.at is None:
            progress.scheduled.append(asdict(replace(command, at=progress.step)))
        # A hook that schedules at every start must not do it twice, or for a step that is over.
        elif command.at >= progress.step and asdict(command) not in progress.scheduled:
            actions.prepare(self._trainer, command)
            progress.scheduled.append(asdict(command))

    def _receive(self, command: Command) -> None:
        """Take a command from outside. A bad one is refused, and the run goes on."""
        try:
            command = _parsed(command)
            answer = self._take(command) if command.at is None else self._schedule(command)
        except BadInput as error:
            console.warn(f"Refused `{command}`: {error}")
            answer = Answer(None, str(error), refused=True)
        if command.origin != "send":
            return
        waits = {"stop": self.answers_at_end, "save": self._answers_after_save}
        if command.name in waits and command.at is None and not answer.refused:
            waits[command.name].append((command, answer))
        else:
            self._answer(command, answer)

    def _take(self, command: Command) -> Answer:
        step = self._trainer.progress.step
        action = actions.prepare(self._trainer, command)
        message = action.carry_out()
        if action.lasting:
            self._note_applied(command)
            self.agenda = commands.overridden(self.agenda, command, step)
        if command.origin != "timer":
            self._journal(command, step, lasting=action.lasting)
        return Answer(self._trainer.progress.step, message or "")

    def _schedule(self, command: Command) -> Answer:
        step, at = self._trainer.progress.step, command.at
        if not isinstance(at, int) or at < step:
            raise BadInput(f"Step {at} has passed: the run has completed {step}.")
        lasting = actions.prepare(self._trainer, command).lasting
        self.agenda = sorted([*self.agenda, Due(at, command, step)], key=lambda due: due.step)
        self._journal(command, at, lasting=lasting, received=step)
        return Answer(at, f"{command.name} is scheduled")

    def _journal(self, command: Command, step: int, **details: object) -> None:
        trainer = self._trainer
        if command.origin == "hook":
            trainer.journal.decide("command", step, **asdict(command), **details)
        else:
            trainer.journal.append("command", step, **asdict(command), **details)
            console.say(f"step {step}: {command}{' is scheduled' * (command.at is not None)}")
        trainer.emit(events.Commanded(trainer.progress.step, command.name))

    def _replay(self, command: Command) -> None:
        """Apply a command that is already in the journal."""
        trainer, step = self._trainer, self._trainer.progress.step
        if command.origin == "guard":
            history.pass_over(trainer, **command.values)
            self._note_applied(command)
            return
        if command.name == "set" and not command.values:
            return  # a later command has overridden all of it
        try:
            action = actions.prepare(trainer, command)
            if not action.lasting:  # first, so that a stop is not met again on resume
                trainer.journal.append("done", step, command=command.id)
            console.say(f"step {step}: {command}")
            action.carry_out()
        except BadInput as error:
            console.warn(f"Cannot apply `{command}` at step {step}: {error}")
            trainer.journal.append("refused", step, command=command.id, reason=str(error))
        else:
            if action.lasting:
                self._note_applied(command)

    def _note_applied(self, command: Command) -> None:
        self._trainer.saver.changed = True
        if command.origin != "hook":
            self._trainer.progress.applied.append(command.id)

    def _answer(self, command: Command, answer: Answer) -> None:
        trainer = self._trainer
        if trainer.world.is_chief:
            trainer.watcher.publish()  # so that `status` agrees with the answer
            files.persist(lambda: trainer.watcher.inbox.answer(command, answer), "answer a command")


def _parsed(command: Command) -> Command:
    return (
        replace(command, values=changes.parse(command.values)) if command.name == "set" else command
    )

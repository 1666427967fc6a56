"""Agree on commands at a step boundary, and apply, journal and answer them in turn."""

import signal
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace

from steadyrun import events
from steadyrun.base import console, files
from steadyrun.control import commands
from steadyrun.control.commands import Command, Due
from steadyrun.control.inbox import Answer
from steadyrun.control.journal import Journal
from steadyrun.control.signals import Signals
from steadyrun.control.watcher import Watcher
from steadyrun.errors import BadInput
from steadyrun.runtime.world import World
from steadyrun.session.actions import Actions
from steadyrun.step.state import TrainState

OUT_OF_TIME = 75  # the exit status, from sysexits.h: try again later


class Steering:
    def __init__(
        self,
        state: TrainState,
        journal: Journal,
        world: World,
        signals: Signals,
        watcher: Watcher,
        actions: Actions,
        emit: Callable[[events.Event], None],
    ) -> None:
        self.paused = self.stopped = False
        self.exit_status: int | None = None  # set when a signal or the time limit stopped the run
        self.agenda: list[Due] = []  # journaled, and still to come
        self.applying = ""  # the id of the command in hand, if it has one
        self.from_hooks: list[Command] = []
        self.answers_at_end: list[tuple[Command, Answer]] = []
        self._answers_after_save: list[tuple[Command, Answer]] = []
        self._arrived: deque[Command] = deque()
        self._state, self._journal, self._world = state, journal, world
        self._signals, self._watcher, self._actions, self._emit = signals, watcher, actions, emit
        actions.built_in |= {"pause": self._pause, "continue": self._continue, "stop": self._stop}

    def open(self) -> None:
        """Line up the commands that the journal holds and the restored state has not had."""
        applied = set(self._state.progress.applied)
        pending = commands.pending_commands(self._journal.entries)
        self.agenda = [due for due in pending if due.command.id not in applied]
        self.from_hooks.clear()

    def listen(self, timers: Iterable[str] = (), *, out_of_time: bool = False) -> None:
        """Share what any rank has heard. `timers` names the commands that the clock asks for."""
        heard = self._world.gather(self._heard(timers, out_of_time))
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

    def apply_next_command(self) -> bool:
        """Take the next command of this boundary. False if there is none.

        A replay must meet them in the same order: the hooks' commands, the journal's, and new ones.
        They go one at a time, as each may make an evaluation due.
        """
        progress = self._state.progress
        if ready := [command for command in progress.scheduled if command["at"] <= progress.step]:
            progress.scheduled.remove(ready[0])
            self._take(replace(Command(**ready[0]), at=None))
        elif self.agenda and self.agenda[0].place <= (progress.step, progress.past_end):
            self._replay(self.agenda.pop(0).command)
        elif self._arrived:
            self._receive(self._arrived.popleft())
        else:
            return False
        return True

    def answer_saves(self, wait_for_commit: Callable[[], None]) -> None:
        """Answer the commands that were waiting for their checkpoint."""
        if self._answers_after_save:
            wait_for_commit()
            while self._answers_after_save:
                self._answer(*self._answers_after_save.pop(0))

    def _pause(self) -> None:
        self.paused = True

    def _continue(self) -> None:
        self.paused = False

    def _stop(self) -> None:
        self.stopped = True

    def _heard(self, timers: Iterable[str], out_of_time: bool) -> list[Command]:
        signals = self._signals
        heard, self.from_hooks = self.from_hooks, []
        if signals.save:
            signals.save = False
            heard.append(Command("save", origin="signal"))
        if self.stopped:
            return heard
        if signals.stop:
            heard.append(Command("stop", [128 + signals.stop], origin="signal"))
        if out_of_time:
            heard.append(Command("stop", [OUT_OF_TIME], origin="timer"))
        if self._world.is_chief and not self._arrived:
            heard += [Command(name, origin="timer") for name in timers]
            while self._watcher.arrived:
                heard.append(self._watcher.arrived.popleft())
        return heard

    def _interrupt(self, command: Command) -> None:
        if not self.stopped:
            [status], step = command.args, self._state.step
            self.stopped, self.exit_status = True, status
            self._journal.append("command", step, **asdict(command), lasting=False)
            why = (
                "near the time limit"
                if status == OUT_OF_TIME
                else signal.Signals(status - 128).name
            )
            console.say(f"step {step}: {why}: saving, then stopping")

    def _queue_for_hook(self, command: Command) -> None:
        """The queue is saved, as a signal may come between a hook's command and its turn."""
        progress, command = self._state.progress, self._parsed(command)
        if command.at is None:
            progress.scheduled.append(asdict(replace(command, at=progress.step)))
        # A hook that schedules at every start must not do it twice, or for a step that is over.
        elif command.at >= progress.step and asdict(command) not in progress.scheduled:
            self._actions.prepare(command)
            progress.scheduled.append(asdict(command))

    def _receive(self, command: Command) -> None:
        """Take a command from outside. A bad one is refused, and the run goes on."""
        try:
            command = self._parsed(command)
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
        step = self._state.step
        action = self._actions.prepare(command)
        self.applying = command.id
        message = action.carry_out()
        if action.lasting:
            self._note_applied(command)
            self.agenda = commands.overridden(self.agenda, command, step)
        if command.origin != "timer":
            self._record(command, step, lasting=action.lasting)
        return Answer(self._state.step, message or "")

    def _schedule(self, command: Command) -> Answer:
        step, at = self._state.step, command.at
        if not isinstance(at, int) or at < step:
            raise BadInput(f"Step {at} has passed: the run has completed {step}.")
        lasting = self._actions.prepare(command).lasting
        self.agenda = sorted([*self.agenda, Due(at, command, step)], key=lambda due: due.place)
        self._record(command, at, lasting=lasting, received=step)
        return Answer(at, f"{command.name} is scheduled")

    def _record(self, command: Command, step: int, **details: object) -> None:
        if command.origin == "hook":
            self._journal.decide("command", step, **asdict(command), **details)
        else:
            if self._state.progress.past_end and step == self._state.step:
                details["past_end"] = True  # so that a replay keeps it behind the Epoch event
            self._journal.append("command", step, **asdict(command), **details)
            remark = "" if command.at is None else " is scheduled"
            console.say(f"step {step}: {command}{remark}")
        self._emit(events.Commanded(self._state.step, command.name))

    def _replay(self, command: Command) -> None:
        """Apply a command that is already in the journal."""
        step = self._state.step
        if command.origin == "guard":
            self._state.pass_over(**command.values)
            self._note_applied(command)
            return
        if command.name == "set" and not command.values:
            return  # a later command has overridden all of it
        try:
            action = self._actions.prepare(command)
            self.applying = command.id
            # First, so that a stop is not met again on resume. A rewind's own entry says so.
            if not action.lasting and command.name != "rewind":
                self._journal.append("done", step, command=command.id)
            console.say(f"step {step}: {command}")
            action.carry_out()
        except BadInput as error:
            console.warn(f"Cannot apply `{command}` at step {step}: {error}")
            self._journal.append("refused", step, command=command.id, reason=str(error))
        else:
            if action.lasting:
                self._note_applied(command)

    def _note_applied(self, command: Command) -> None:
        self._state.unsaved = True
        if command.origin != "hook":
            self._state.progress.applied.append(command.id)

    def _answer(self, command: Command, answer: Answer) -> None:
        if self._world.is_chief:
            self._watcher.publish()  # so that `status` agrees with the answer
            inbox = self._watcher.inbox
            files.retry_write(lambda: inbox.answer(command, answer), "answer a command")

    def _parsed(self, command: Command) -> Command:
        if command.name != "set":
            return command
        return replace(command, values=self._actions.parsed(command.values))

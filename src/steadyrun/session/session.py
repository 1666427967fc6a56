"""Locks the run folder, resumes the run, and records how this start of it ended."""

import contextlib
import copy
import functools
import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from steadyrun import events
from steadyrun.base import console, files, heartbeat
from steadyrun.config import Config
from steadyrun.control import lock
from steadyrun.control.journal import Journal
from steadyrun.control.signals import Signals
from steadyrun.control.status import Published, State, Status, publish
from steadyrun.control.watcher import Watcher, stacks
from steadyrun.errors import BadInput, Damaged
from steadyrun.proof import trial
from steadyrun.proof.verifier import Verifier, losses_after
from steadyrun.restore import recovery
from steadyrun.runtime.world import World
from steadyrun.session import changed_flags, debugger, failures, identity
from steadyrun.session.actions import Actions, Offered
from steadyrun.session.checkpointer import Checkpointer, Contents, Ending
from steadyrun.session.hook_runner import HookRunner
from steadyrun.session.logger import Logger
from steadyrun.session.resume import Resume
from steadyrun.session.steering import Steering
from steadyrun.session.time_limit import TimeLimit
from steadyrun.step.state import TrainState
from steadyrun.store import plot
from steadyrun.store.folder import FORMAT, Folder, new_id
from steadyrun.store.writer import Writer

_LAST_SAVE_SECONDS = 600


class Session:
    """The parts that any training loop needs, wired together. It knows of no task or update.

    A loop calls, inside `locked`: `resume` and `begin` inside `starting`, and then its steps and
    `end` inside `running`. `handle` is what hooks and commands get as their first argument.
    `details` gives fields of the status that the loop knows better.
    """

    def __init__(
        self,
        folder: Folder,
        config: Config,
        contents: Contents,
        world: World,
        signals: Signals,
        *,
        handle: object,
        hooks: Mapping[str, Callable[..., object]],
        commands: Mapping[str, Offered],
        sets: Collection[str] = (),
        since: float,
        actions: Callable[..., Actions] = Actions,
        details: Callable[[], Mapping[str, Any]] = dict,
        keep_generators: bool = False,
    ) -> None:
        self.folder, self.world, self._details = folder, world, details
        self._contents, self._signals, self._handle = contents, signals, handle
        self.trial = None
        if orders := trial.orders():
            self.trial = trial.Trial(orders, folder.path, scores=bool(sets))
            hooks = {k: hook for k, hook in hooks.items() if getattr(hook, "inherited", True)}
            hooks = {**hooks, "steadyrun check": self.trial}
        self._token, self._ids = world.gather(new_id())[0], 0
        self._time_limit = TimeLimit(config.max_time, since)
        self.state = state = TrainState(config)
        self.journal = journal = Journal(folder, read=False)
        self.logger = Logger(
            state,
            folder,
            writes=world.is_chief,
            on_row=lambda row: self.hooks.emit(events.Logged(row["step"], row)),
        )
        self.writer = Writer(folder, world.rank, world.size, self.logger.sync)
        self.hooks = HookRunner(
            hooks,
            handle,
            state,
            world.device,
            self.writer.wait_for_copy,
            keep_generators=keep_generators,
        )
        self.verifier = Verifier(journal, self.hooks.trouble)
        self.checkpointer = Checkpointer(
            state,
            contents,
            journal,
            world,
            self.writer,
            token=self._token,
            on_saved=lambda step: self.hooks.emit(events.Saved(step)),
            timing=functools.partial(self.logger.timing, "save"),
        )
        self.watcher = Watcher(folder, self.status)
        self.actions = actions(state, self.hooks, world, commands, sets, self._configure)
        self.actions.built_in |= {"save": self.checkpointer.request, "stacks": stacks}
        self.steering = Steering(
            state, journal, world, signals, self.watcher, self.actions, self.hooks.emit
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def take() -> None:
                self.folder.check_usable()
                stack.enter_context(lock.hold(self.folder, self._made_last_start))
                self.hooks.emit(events.Opening(0))
                self.folder.check_usable()  # a hook may have fetched a run of a newer format
                failures.forget(self.folder)

            self.world.on_chief(take)
            stack.callback(self.watcher.close)
            yield

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """A start that is refused changes nothing in the folder."""
        return failures.explaining(self.folder, self.world, no_note=BadInput)

    def resume(self) -> Resume:
        return Resume(self.folder, self.journal, self.world, self.hooks.named.values())

    def begin(
        self,
        resume: Resume,
        about: identity.About,
        *,
        fixed: dict[str, Any],
        model: dict[str, Any],
        planned_bytes: Callable[[], int],
        names: Collection[str] | None = None,
    ) -> None:
        """Journal this start, and restore the checkpoint. `fixed` is the run's identity.

        `names` are the settings to record, for a loop that does not have them all.
        """
        state, journal, previous = self.state, self.journal, resume.previous
        given = {k: v for k, v in state.plan.recorded().items() if names is None or k in names}
        environment = identity.environment(state.config, self.world, about)
        changes = self._changed_flags(resume, given)
        settings = identity.settings(state.given, given, about, whole=names is None)
        run_id = self.world.on_chief(lambda: resume.describe(about.assets, settings))
        manifest = resume.found.manifest
        step = manifest.step if manifest else 0
        if manifest and changes:
            changed_flags.record(journal, self.watcher.inbox, manifest, changes, self.new_id())
        journal.append(
            "start",
            step,
            program="steadyrun",
            format=FORMAT,
            run=run_id,
            token=self._token,
            notes=about.notes,
            given=given,
            identity=fixed,
            environment=environment,
            model={**model, "description": None} if previous else model,
        )
        if manifest and previous and previous["environment"] == environment:
            self.verifier.expect(self.world.on_chief(lambda: losses_after(self.folder, step)))
        self._adopt(resume.found)
        if manifest:
            journal.note_beginning()
            if previous:
                identity.warn_of_rounding(previous, environment)
            console.say(f"Resuming {self.folder} from step {step}.")
        if self.world.is_chief:
            self.checkpointer.warn_of_space(planned_bytes())
            resume.tidy()
            self.watcher.start()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with failures.explaining(self.folder, self.world):
                yield
        except Exception as error:
            self._fail(error)
            raise
        finally:
            self.writer.abandon()

    def listen(self, timers: Sequence[str] = ()) -> None:
        """Take in signals and commands, and those that the clock asks for."""
        self.verifier.compare(self.state.progress.row)
        if self._signals.stop == signal.SIGINT and self.state.config.debug == "interrupt":
            self._signals.clear()
            self.debug()
        if self.trial:
            timers = (*timers, *self._follow(self.trial))
        if self.checkpointer.timer_due:
            timers = ("save", *timers)
        self.steering.listen(timers, out_of_time=self._out_of_time())

    def stopping(self) -> bool:
        """Whether this rank has reason to cut long work short."""
        heartbeat.pulse()  # work that keeps asking is not stuck
        return bool(self._signals.stop or self.steering.exit_status or self._out_of_time())

    def go_back(self) -> None:
        """After a rollback or a rewind was journaled, do what a resume would."""
        self._adopt(recovery.recover(self.folder, self.journal, self.world))

    def end(self, ending: Ending) -> None:
        folder, step, best = self.folder, self.state.step, self.state.best
        self.verifier.compare(self.state.progress.row, last=True)
        if self.world.is_chief and ending == "finished" and not self.trial:
            files.retry_write(lambda: plot.save(folder), "save the plot")
        message = ""
        if ending == "finished" and best.out_of_patience(self.state.config):
            message = f"{best.metric} has not improved in {best.misses} evaluations"
        saved, last_saved = f"Saved in {folder}.", self.checkpointer.last_finite
        if last_saved is not None:
            message = f"the weights are not finite, so the last checkpoint is of step {last_saved}"
            saved = f"Nothing later is saved in {folder}."
        self.journal.append("end", step, state=ending, message=message)
        self.hooks.emit(events.End(step, ending))
        self.logger.flush(tell=False)  # no event follows End
        files.retry_write(self.logger.sync, f"write {folder.metrics}")
        self._publish(ending, message)
        summary = f"{ending.capitalize()} at step {step}{f': {message}' if message else ''}."
        if best.step is not None:
            summary += f" Best {best.metric}: {best.score:.5g}, at step {best.step}."
        console.say(f"{summary} {saved}")
        if self.trial:
            self.world.gather(None)
            self.trial.end(step, ending)

    def new_id(self) -> str:
        """An id for a journal entry that every rank makes."""
        self._ids += 1
        return f"{self._token}-{self._ids}"

    def debug(self) -> None:
        with self.logger.display.hidden():
            debugger.enter(self._handle)

    def status(self) -> Status:
        """Called from the watcher's thread too, so it only reads."""
        now, plan, best = self.logger.readout(), self.state.plan, self.state.best
        foreseeable = not (
            self.state.finished or plan.own_scheduler or callable(plan.config.schedule)
        )
        failure = self.writer.failure
        current = Published(
            state="paused" if self.steering.paused else "running",
            step=now.step,
            steps=now.total,
            lr=plan.rate(now.step) if foreseeable else now.lr,
            loss=now.loss,
            seconds_left=now.seconds_left,
            best=None
            if best.step is None
            else {"metric": best.metric, "score": best.score, "step": best.step},
            saved=self.checkpointer.last,
            pending=[f"{due.command} (at step {due.step})" for due in self.steering.agenda],
            message=f"waiting for the disk: {failure.strerror}" if failure else "",
        )
        return replace(current, **self._details())

    def _follow(self, orders: trial.Trial) -> list[str]:
        """Do as `steadyrun check` has asked. Returns the commands that it wants."""
        step = self.state.step
        orders.has_epochs |= self.state.plan.epoch is not None
        if orders.is_killed_at(step):
            self.checkpointer.wait()
            orders.kill(step)
        if orders.saves_at(step):
            self.checkpointer.request()
        self.steering.stopped |= orders.stops_at(step, self.world.any)
        return ["eval"] if orders.scores_at(step) else []

    def _made_last_start(self) -> bool:
        with contextlib.suppress(Damaged):
            return (Journal(self.folder).last("start") or {}).get("token") == self._token
        return False

    def _changed_flags(self, resume: Resume, given: dict[str, Any]) -> dict[str, Any]:
        """The settings that differ from the last start's, checked against the checkpoint."""
        if not resume.found.manifest:
            return {}
        if changes := changed_flags.find(self.journal, given):
            saved = copy.copy(self.state)
            saved.load_state_dict(resume.found.manifest.state["loop"])
            self.actions.changed_plan(saved, changes)
        if changed_flags.retry_after_divergence(
            self.journal, resume.found.catalog, self.world, changes, self.new_id()
        ):
            resume.read()
        return changes

    def _adopt(self, found: recovery.Recovery) -> None:
        """Restore the checkpoint that was found, and cut the folder back to it."""
        if self.world.is_chief:
            found.tidy()
        self.checkpointer.open(found.catalog, found.manifest)
        self.logger.open()
        self.steering.open()
        step, best = self.state.step, self.state.best
        for problem in found.damage.values():
            self.journal.append("damage", step, problem=problem)
            self.hooks.trouble(f"{problem}. It is set aside; going on from step {step}.")
        if best.step is not None and found.best is None:
            console.warn(
                f"The best weights, of step {best.step}, are lost. "
                "The next score counts as the best."
            )
            best.score = best.step = None

    def _configure(self, config: Config) -> None:
        self.writer.wait_for_copy()
        self._contents.configure(config)

    def _out_of_time(self) -> bool:
        save_seconds = self.checkpointer.expected_seconds
        return self._time_limit.is_near(self.logger.longest_step, save_seconds)

    def _fail(self, error: BaseException) -> None:
        """Record why. Nothing is saved: the update may be half applied."""
        step, message = self.logger.readout().step, failures.message(error, self.world)
        self.world = self.world.alone()
        if self.world.size == 1:  # a save in hand is of an earlier, sound step
            self.writer.wait(until=time.monotonic() + _LAST_SAVE_SECONDS)
        self.logger.flush(tell=False)
        self.journal.append("end", step, state="failed", message=message)
        self.hooks.tell_of_failure(step, error)
        self._publish("failed", message)

    def _publish(self, state: State, message: str) -> None:
        if not self.world.is_chief:
            return
        self.watcher.close()
        last = replace(self.status(), state=state, message=message, seconds_left=None)

        def write() -> None:
            publish(self.folder, last, durable=True)
            if state != "failed":
                for command, answer in self.steering.answers_at_end:
                    self.watcher.inbox.answer(command, answer)

        files.retry_write(write, f"write {self.folder.status}")

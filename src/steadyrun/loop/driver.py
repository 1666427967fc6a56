"""A Loop's session: from the lock to the end of an outermost loop, and all between two steps."""

import atexit
import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from steadyrun import events
from steadyrun.base import console, files, intervals
from steadyrun.base.finite import finite
from steadyrun.config import Config
from steadyrun.control import lock
from steadyrun.control.signals import Signals
from steadyrun.errors import BadInput, Error, Interrupted
from steadyrun.loop import rows
from steadyrun.loop.actions import SETTINGS, LoopActions
from steadyrun.loop.checkpoints import Checkpoints
from steadyrun.loop.contents import Contents
from steadyrun.loop.place import Place
from steadyrun.runtime.devices import borrowed_generators
from steadyrun.runtime.world import World
from steadyrun.session import identity
from steadyrun.session.checkpointer import Ending
from steadyrun.session.session import Session
from steadyrun.step.plan import Plan
from steadyrun.store.folder import Folder
from steadyrun.store.reader import Reader

_BOUNDARY_SECONDS = 0.1  # quicker steps than this do not each write their rows and read the timers
_PROMPT_STEPS = 100  # after a checkpoint, whose rows are not held: a resume is verified by them
_PAUSE_SECONDS = 0.02
_SLOW_SECONDS = 0.02

_open: dict[Path, "Driver"] = {}


class _ScriptSignals(Signals):
    def _receive(self, number: int, frame: FrameType | None) -> None:
        """Ctrl-C reaches a loader's workers too, and their death would end the step in hand."""
        if number != signal.SIGINT or torch.utils.data.get_worker_info() is None:
            super()._receive(number, frame)


class Driver:
    """`handle` is the first argument of each hook."""

    def __init__(
        self,
        folder: Folder,
        config: Config,
        contents: Contents,
        hooks: Mapping[str, Callable[..., object]],
        about: identity.About,
        handle: object,
    ) -> None:
        self.folder, self.config, self.world = folder, config, World(contents.device)
        self.step, self.place = 0, Place()
        self.pending = False  # the last step awaits its `boundary`
        self._given, self._contents, self._hooks = config, contents, hooks
        self._about, self._handle, self._since = about, handle, time.time()
        self._signals, self._process = _ScriptSignals(), os.getpid()
        self._stack: contextlib.ExitStack | None = None
        self._identity: dict[str, Any] = {}
        self._arrived = self._finished = False
        self._values: rows.Values = {}  # logged since the last step
        self._latest: rows.Values = {}  # logged in the last step
        self._due = self._saved_at = self._arrived_at = self._floor = -1
        self._boundary_at = 0.0

    @property
    def is_open(self) -> bool:
        """False in a forked child too, which must leave the folder to its parent."""
        return self._stack is not None and os.getpid() == self._process

    @property
    def is_slow(self) -> bool:
        """Whether steps take so long that some microseconds more do not count."""
        return self._session.logger.longest_step > _SLOW_SECONDS

    def open(self) -> None:
        """Lock the folder, and find its newest checkpoint. The script's state is left as it is."""
        if (other := _open.get(self.folder.path)) and not other._arrived:
            other._abandon()  # its script failed on the way to its loop, as in a notebook
        contents = self._contents
        contents.sort()
        self.world = world = replace(World.join("cpu"), device=contents.device)
        self._checkpoints = Checkpoints(contents, world, self._describe_place)
        with contextlib.ExitStack() as stack, borrowed_generators(world.device):
            stack.callback(contents.rate.release)
            stack.enter_context(self._signals.caught())
            self._session = session = Session(
                self.folder,
                self._given,
                self._checkpoints,
                world,
                self._signals,
                handle=self._handle,
                hooks=self._hooks,
                commands={},
                since=self._since,
                actions=functools.partial(LoopActions, contents),
                details=self._details,
                keep_generators=True,
            )
            session.state.plan = Plan(self._given, {"train": 1.0}, None, None)
            world.check_one_run(str(self.folder.path))
            if session.trial:
                session.trial.more_may_follow = True
            stack.enter_context(session.locked())
            with session.starting(), console.quiet(self._finished):
                self._begin()
            stack.enter_context(session.running())
            self._rows, self._stack = rows.Rows(session), stack.pop_all()
        _open[self.folder.path] = self
        atexit.register(self._abandon)
        self._arrived = False
        if not self._finished:
            self._latest = {}

    def saved_place(self, reader: Reader | None = None) -> Place | None:
        """Where the loops stood at a checkpoint, by default the newest."""
        if reader := reader or self._checkpoints.found:
            return Place.of(self._checkpoints.read(reader, ["place"])["place"]["loops"])
        return None

    def saved_state(self, reader: Reader | None = None) -> dict[str, Any]:
        reader = reader or self._checkpoints.found
        assert reader is not None
        return self._checkpoints.read(reader)

    def kept(self) -> list[Reader]:
        """The checkpoints that are exempt from rotation, oldest first."""
        manifests = self._session.checkpointer.settled_catalog().states()
        return [Reader(self.folder, manifest) for manifest in manifests if manifest.kept]

    def arrive(self, saved: Mapping[str, Any] | None = None) -> None:
        """The state is that of the session's step: restored from `saved`, or the script's own."""
        session = self._session
        self.step, self.config = session.state.step, session.state.config
        self._arrived_at = self.step
        self._floor = self.step if self._checkpoints.found and not saved else -1
        if found := self._checkpoints.found:
            logged = self._checkpoints.read(found, ["place"])["place"]
            self._latest, self._rows.written = dict.fromkeys(logged["latest"]), logged["written"]
        if saved:
            self._values = {}
        self._arrived, self._finished, self.pending = True, False, True
        self._checkpoints.trust()
        self.foresee()
        session.hooks.emit(events.Start(self.step))
        self._rows.restart_clock()
        self.settle()

    def foresee(self) -> None:
        state = self._session.state
        state.plan = replace(state.plan, total=self.place.total(self.step))
        if self._session.trial:
            self._session.trial.has_epochs |= len(self.place.levels) > 2

    def end_epoch(self) -> None:
        """An epoch is a turn of an outermost loop that holds another."""
        session, config = self._session, self.config
        progress = session.state.progress
        progress.epochs_before, progress.epochs = progress.epochs, progress.epochs + 1
        in_epochs = [i for i in (config.save_every, config.keep_every) if intervals.epochs(i)]
        if any(map(self.is_due, in_epochs)):
            self.pending = True
        if intervals.epochs(config.log_every) and self.is_due(config.log_every):
            session.logger.add({})
        session.hooks.emit(events.Epoch(self.step, int(progress.epochs)))

    def is_due(self, interval: intervals.Interval) -> bool:
        return self._session.state.is_due(interval)

    def log(self, values: Mapping[str, Any]) -> None:
        if not rows.take(values, self._values):
            self._due = 0
        if self._finished and not self.is_open and self.world.is_chief:
            logger = self._session.logger
            with lock.hold(self.folder):
                logger.add(self._values, reserved=())
                logger.flush(tell=False)
                files.retry_write(logger.sync, f"write {self.folder.metrics}")

    def stepped(self, last: bool) -> None:
        """A step has ended. This is all that most steps cost."""
        values, before, signals = self._values, self._latest, self._signals
        self._values, self._latest = {}, values
        self.step += 1
        if (
            last
            or self.step >= self._due
            or signals.stop
            or signals.save
            or self._session.watcher.arrived
            or not values.keys() <= before.keys()
            or time.perf_counter() > self._boundary_at
        ):
            self.pending = True
            self._rows.record(
                self.step, values, self._contents.rate.present, values.keys() - before
            )
        elif intervals.on_step(self.config.log_every, self.step):
            self._rows.hold(self.step, values, self._contents.rate.present)

    def settle(self) -> None:
        """Outside a step: record the last one, with what has been logged since."""
        if not self._arrived:
            return
        self._rows.record(self.step, self._latest, self._contents.rate.present, set())
        if self._values:
            values, self._values = self._values, {}
            self._rows.add(values)

    def boundary(self) -> None:
        """Take commands and save, before the next item is fetched. Raises `Interrupted` to stop."""
        session = self._session
        steering, checkpointer = session.steering, session.checkpointer
        self.settle()
        while True:
            checkpointer.announce()
            session.logger.flush()
            session.listen()
            if steering.apply_next_command():
                self.config = session.state.config
                self.foresee()
                continue
            can_resume = not self.world.any(not self.place.can_resume)
            if can_resume:
                # The checkpoint that ended the loop before this one must not be replaced.
                if self.step != self._floor:
                    checkpointer.save_if_due("stopped" if steering.stopped else None)
                steering.answer_saves(checkpointer.wait)
            if can_resume and steering.stopped:
                self._signals.clear()
                self.close("stopped")
                raise Interrupted(steering.exit_status or 0)
            if steering.stopped or not steering.paused:
                break
            files.pause(_PAUSE_SECONDS)
            self._rows.restart_clock()
        self.pending, self._due = not can_resume, self._next_due()
        self._boundary_at = time.perf_counter() + _BOUNDARY_SECONDS

    def save_soon(self) -> None:
        self._session.checkpointer.request()
        self._session.state.unsaved = self.pending = True

    @property
    def just_saved(self) -> bool:
        return self._saved_at == self.step

    def finish(self, *, keep: bool) -> None:
        """The outermost loop has ended. With `keep`, its checkpoint is exempt from rotation."""
        session = self._session
        self.settle()
        if self.step and self.config.log_every != "never":
            session.logger.add({})
        session.logger.flush()
        session.state.unsaved = True
        if session.checkpointer.save_if_due("finished", keep=keep):
            session.steering.answer_saves(session.checkpointer.wait)
            self.close("finished")
        else:
            last = session.checkpointer.last_finite
            self.fail(Error(f"The weights are not finite. The last checkpoint is of step {last}."))

    def close(self, ending: Ending) -> None:
        session = self._session
        with borrowed_generators(self.world.device):
            session.checkpointer.wait()
            if ending == "finished":
                session.state.plan = replace(session.state.plan, total=self.step)
            session.end(ending)
            self._finished = ending == "finished"
            self._release().close()

    def fail(self, error: BaseException) -> None:
        """Record the failure, which is the script's to raise. Nothing is saved."""
        if not self.is_open:
            return
        self._finished, self._values, stack = False, {}, self._release()
        if not isinstance(error, Exception):
            error = Error(f"The loop was left by {type(error).__name__}.")
        with contextlib.suppress(Exception):
            self.settle()
        with contextlib.suppress(Exception):
            stack.__exit__(type(error), error, error.__traceback__)
        self._signals.clear()

    def _begin(self) -> None:
        session, contents = self._session, self._contents
        # The lines between two outermost loops may rebuild the model.
        self._identity = self._identity or identity.of_loop(
            contents.modules, contents.optimizers, self.world.size, self._about
        )
        resume, fixed = session.resume(), self.world.on_chief(lambda: self._identity)
        manifest = resume.found.manifest
        if manifest and "place" not in manifest.state:
            raise BadInput(f"{self.folder} holds a Run, not a Loop. Name another folder.")
        resume.check(fixed, None)
        models = list(contents.modules.values())
        model = identity.describe_model(models[0] if len(models) == 1 else nn.ModuleList(models))
        weights = sum(tensor.nbytes for tensor in contents.trained().values())
        session.begin(
            resume,
            self._about,
            fixed=fixed,
            model={**model, "initial": contents.initial_values()},
            planned_bytes=lambda: 4 * weights * (self._given.keep + 1),  # as with Adam
            names=SETTINGS,
        )

    def _next_due(self) -> int:
        """The next step that needs the session, whatever the clock says."""
        session, step, config = self._session, self.step, self.config
        if session.hooks.named or self.world.size > 1 or step < 2 or step == self._floor:
            return step + 1
        periods = [config.save_every, config.keep_every]
        if step < max(self._saved_at, self._arrived_at) + _PROMPT_STEPS:
            periods.append(config.log_every)
        steps = [step + p - step % p for p in periods if isinstance(p, int)]
        steps += [due.step for due in session.steering.agenda[:1]]
        return min([*steps, session.verifier.next_step or 1 << 62])

    def _describe_place(self) -> dict[str, Any]:
        self._saved_at = self.step
        logged = {"latest": list(self._latest), "written": self._rows.written}
        return {"loops": self.place.state_dict(), **logged}

    def _details(self) -> dict[str, Any]:
        present = self._contents.settable().items()
        variables = {k: v.item() if isinstance(v, np.generic) else v for k, v in present}
        return finite({"lr": self._contents.rate.present, "variables": variables})  # type: ignore[no-any-return]

    def _release(self) -> contextlib.ExitStack:
        stack, self._stack = self._stack, None
        assert stack is not None
        atexit.unregister(self._abandon)
        _open.pop(self.folder.path, None)
        self.place = Place()
        return stack

    def _abandon(self) -> None:
        self.fail(Error("The script ended before its outermost loop did."))

"""The training loop. It alone knows all the parts, and tells each what the others return."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from steadyrun import events
from steadyrun.base import console, files, heartbeat, intervals
from steadyrun.config import Config
from steadyrun.control.signals import Signals
from steadyrun.data.batches import to_device
from steadyrun.errors import BadInput
from steadyrun.proof.of_run import RunWatch
from steadyrun.restore import warm_start, weights
from steadyrun.run import history, record
from steadyrun.run.setup import Setup
from steadyrun.run.validator import Validator
from steadyrun.runtime.devices import autocast, pick_precision
from steadyrun.runtime.world import World
from steadyrun.session import identity
from steadyrun.session.checkpointer import Ending
from steadyrun.session.logger import RESERVED
from steadyrun.session.session import Session
from steadyrun.session.stateful import as_given
from steadyrun.shares import Adaptive
from steadyrun.step import own_scheduler
from steadyrun.step.evaluator import DEFAULT_BATCH_SIZE
from steadyrun.step.feed import Feed
from steadyrun.step.module import TrainModule
from steadyrun.step.plan import FUNCTION, Plan
from steadyrun.step.state import has_state
from steadyrun.step.task import sort_result
from steadyrun.step.update import Outcome

_PAUSE_SECONDS = 0.02
_CAUSES = {
    "non-finite": "the loss or its gradient is not finite",
    "spike": "the loss spiked",
    "blow-up": "the loss is far above its usual level",
}


class Trainer:
    def __init__(
        self, setup: Setup, handle: object, world: World, signals: Signals, since: float
    ) -> None:
        self.setup, self.is_built = setup, False
        tasks = setup.tasks
        if compiler := setup.compiler:
            tasks = {name: replace(task, loss=compiler(task.loss)) for name, task in tasks.items()}
        self.feed = Feed(tasks, setup.config, world)
        self.module = TrainModule(setup.model, world, self._extras, save_frozen=setup.save_frozen)
        self.session = session = Session(
            setup.folder,
            setup.config,
            self.module,
            world,
            signals,
            handle=handle,
            hooks=setup.hooks,
            commands=setup.commands,
            sets=setup.evals,
            since=since,
        )
        self.state = session.state
        self.validator = Validator(
            setup.evals,
            [t.share.metric for t in setup.tasks.values() if isinstance(t.share, Adaptive)],
            self.state,
            self.module,
            session.journal,
            setup.folder,
            log=session.logger.add,
            emit=session.hooks.emit,
            stopping=session.stopping,
            wait_for_copy=session.writer.wait_for_copy,
        )
        self._unsaved = RunWatch(
            setup.model,
            setup.tasks,
            setup.hooks,
            lambda: self.module.optimizers.named,
            {name: as_given(thing) for name, thing in setup.state.items()},
            setup.about.unsaved,
        )
        session.actions.built_in |= {"eval": self.validator.report, "rewind": self._rewind}

    def fit(self) -> Ending:
        session = self.session
        session.world.check_one_run(str(self.setup.folder.path))
        with session.locked(), contextlib.closing(self.feed):
            with session.starting():
                self._start()
            with session.running():
                resumed_at = self.state.step
                ending = self._train()
                session.end(ending)
                if ending == "finished" and 0 < resumed_at == self.state.step:
                    record.tell_nothing_was_trained(self.state, session.journal, session.folder)
        if not session.steering.exit_status:  # else time is short, and the script will not go on
            self.module.release()
        return ending

    def build(self, before: Mapping[str, Any]) -> None:
        """Make the optimizers and the plan. `before` has the settings of the last start."""
        setup, module = self.setup, self.module
        module.place(setup.optimizer, setup.config)
        module.optimizers.check_choices({k: task.optimizers for k, task in setup.tasks.items()})
        config = self._settled(before)
        shares = {
            name: float(task.share) if isinstance(task.share, int | float) else FUNCTION
            for name, task in setup.tasks.items()
        }
        plan = Plan(config, shares, self.feed.epoch, self.feed.stride).measured(self.state.progress)
        hooks_save = any(map(has_state, setup.hooks.values()))
        has_scheduler = own_scheduler.detect(
            module.optimizers, setup.state.values(), config, hooks_save=hooks_save
        )
        self.state.plan = replace(plan, own_scheduler=has_scheduler)
        module.configure(config)
        plain = replace(config, compile=False) if setup.compiler else config  # it is done already
        module.make_updater(self.feed, plain, self.session.writer.held)
        self.is_built = True

    def planned_bytes(self) -> int:
        config, total = self.state.config, self.state.plan.total or 0
        return self.module.planned_bytes(config, total, with_best=bool(self.setup.evals))

    @contextlib.contextmanager
    def scoring_weights(self) -> Iterator[None]:
        self.session.writer.wait_for_copy()
        with self.module.scoring_weights():
            yield

    def between_steps(self) -> Ending | None:
        """All that happens between two steps. The checkpoint comes last, so that it holds the rest.

        No part does its work twice, so after any change they are all simply gone through again.
        """
        session, validator = self.session, self.validator
        steering, checkpointer = session.steering, session.checkpointer
        while True:
            heartbeat.pulse()
            checkpointer.announce()
            if validator.score_if_due():
                checkpointer.request_best()
            session.logger.flush()
            session.listen(["eval"] if validator.report_due else [])
            if validator.due:  # it was cut short, and no command may come before it
                if not steering.stopped:
                    continue
            elif steering.apply_next_command():
                continue
            ending = self._ending()
            if not checkpointer.save_if_due(ending):
                self._roll_back("the weights are not finite")
                continue
            steering.answer_saves(checkpointer.wait)
            if ending or not steering.paused:
                return ending
            files.pause(_PAUSE_SECONDS)

    def train_step(self) -> None:
        """Make the next update, or as many as the device takes between two reads."""
        state, logger, updater = self.state, self.session.logger, self.module.updater
        began, epochs, found_end = time.perf_counter(), state.progress.epochs, False
        with self.session.hooks.around_step():
            for _ in range(self._stride()):
                with logger.timing("data"):
                    if found_end := self.feed.find_end_of_epoch(state.plan, state.progress):
                        break
                    work = self.feed.take(state.plan, state.progress)
                if work is None:
                    self._run_out()
                    break
                with logger.timing("compute"):
                    self.module.prepare_update(self.setup.tasks[work.task].optimizers, state.config)
                    updater.update(work, state)
                if self._ends_interval_in_epochs():
                    break
            outcomes = updater.outcomes()
        seconds = (time.perf_counter() - began) / max(len(outcomes), 1)
        for outcome in outcomes:
            if cause := self.record_step(outcome, seconds):
                self._roll_back(cause)
                return
        if found_end:
            state.unsaved = True
            if state.is_due(state.config.log_every):
                logger.add({})
        for epoch in range(int(epochs) + 1, int(state.progress.epochs) + 1):
            self.session.hooks.emit(events.Epoch(state.step, epoch))

    def record_step(self, outcome: Outcome, seconds: float) -> str | None:
        """Log a step and tell the hooks. Returns the cause if trouble has lasted too long."""
        session, state, work, skip = self.session, self.state, outcome.work, outcome.skip
        values, guard, config = dict(outcome.values), state.guard, state.config
        loss, lasting = values.pop("loss", 0.0), False
        trouble: str | None = "spike" if outcome.spike else skip
        self._log(outcome, seconds)
        if skip:
            session.journal.decide("skip", work.step, cause=skip)
        if trouble == "spike":
            guard.record_spike(work.task, loss)
        elif not skip and not guard.record_healthy(
            work.step, work.task, loss, config, outcome.lr, self.module.weight_norm
        ):
            trouble = "blow-up"
        if cause := _CAUSES.get(trouble or ""):
            lasting = guard.record_skip(work.step, config)
            skipped = " was skipped" if skip else ""
            remedy = "" if trouble == "non-finite" else f" {history.OFF_SWITCH}"
            session.hooks.trouble(f"Step {work.step}{skipped}: {cause} ({loss:.4g}).{remedy}")
        shown = None if skip else loss
        session.hooks.emit(events.Step(work.step, work.task, shown, outcome.lr, values))
        self._unsaved.stepped(work.step)
        session.logger.display.stepped(last=work.step == state.plan.total)
        return f"{cause}, again and again" if lasting else None

    def _start(self) -> None:
        setup, world, resume = self.setup, self.session.world, self.session.resume()
        if setup.init_from and not resume.has_begun:
            source, frozen_too = setup.init_from, setup.save_frozen
            world.on_chief(lambda: warm_start.apply(source, setup.model, frozen_too=frozen_too))
        legacy = not resume.false_start and record.is_legacy(resume.previous)
        if legacy:
            self.feed.read_as_legacy()
            self.validator.read_as_legacy()
        if not resume.has_begun:
            record.warn_of_unused_seed(setup)
        model, fixed = identity.describe_model(setup.model), world.on_chief(self._identity)
        manifest = resume.found.manifest
        misfit = weights.differences(setup.model, manifest) if manifest else None
        if manifest and not misfit:
            weights.check_external(setup.model, manifest, setup.folder)
        self.build(resume.previous["given"] if manifest and resume.previous else {})
        fixed["optimizer"] = self.module.optimizers.describe()
        fixed |= record.optimizers_of_tasks(setup, self.module.optimizers.named)
        data_files = world.on_chief(lambda: record.data_files(setup.about))
        with record.naming_changed_files(resume.previous, data_files):
            resume.check(fixed, misfit, warm_start=bool(setup.init_from))
        fixed |= record.unchecked(data_files, legacy=legacy)
        self.session.begin(
            resume, setup.about, fixed=fixed, model=model, planned_bytes=self.planned_bytes
        )

    def _extras(self) -> dict[str, Any]:
        kinds = {"state": self.setup.state, "hook": self.setup.hooks, "data": self.feed.sources}
        return {
            f"{kind} {name}": thing
            for kind, things in kinds.items()
            for name, thing in things.items()
            if has_state(thing)
        }

    def _identity(self) -> dict[str, Any]:
        setup, evals = self.setup, self.validator.fingerprints
        data = {name: source.fingerprint() for name, source in self.feed.sources.items()}
        seed = setup.config.seed
        fixed = identity.of_run(setup.model, setup.frozen, seed, data, evals, setup.about)
        return fixed | record.further_identity(self.feed.sources, self.validator.evaluators)

    def _settled(self, before: Mapping[str, Any]) -> Config:
        """The config with open settings filled. What an earlier start chose by itself stands."""
        config, optimizers = self.setup.config, self.module.optimizers
        batch_size = config.batch_size or self.feed.own_batch_size or DEFAULT_BATCH_SIZE
        parameters = sum(p.numel() for p in self.setup.model.parameters())
        usual_interval = self.validator.default_interval(batch_size, parameters)
        filled: dict[str, Any] = {
            "batch_size": batch_size,
            "lr": optimizers.own_lr,
            "weight_decay": optimizers.own_decay,
            "eval_every": before.get("eval_every", usual_interval),
            "precision": before.get("precision", pick_precision("auto", self.session.world.device)),
        }
        left_open = {k: v for k, v in filled.items() if getattr(config, k) in (None, "auto")}
        return replace(config, **left_open)

    def _train(self) -> Ending:
        session = self.session
        with session.logger.display.showing():
            session.hooks.emit(events.Start(self.state.step))
            if len(self.setup.tasks) > 1 and self.state.step == 0:
                self._try_each_task()
            if self.setup.config.debug == "start":
                session.debug()
            with heartbeat.watched():
                while not (ending := self.between_steps()):
                    self.train_step()
                session.checkpointer.wait()
        return ending

    def _try_each_task(self) -> None:
        """A task whose turn comes hours from now should show a wrong loss or batch at once."""
        device, parallel = self.session.world.device, self.module.parallel
        for name, task in self.setup.tasks.items():
            if (batch := self.feed.sources[name].peek()) is not None:
                self.session.writer.wait_for_copy()
                with self.module.trying(), autocast(self.state.config.precision, device):
                    moved = to_device(batch, device)
                    means, _ = sort_result(parallel.call(lambda m: task.loss(m, moved)))  # noqa: B023
                if "loss" not in means:
                    raise BadInput(f'Expected the key "loss" from the task {name!r}.')

    def _ending(self) -> Ending | None:
        if self.state.finished and not self.validator.due:
            return "finished"
        return "stopped" if self.session.steering.stopped else None

    def _log(self, outcome: Outcome, seconds: float) -> None:
        work, values, carried = outcome.work, outcome.values, {}
        row: dict[str, Any] = {"step": work.step, "loss": None, "lr": outcome.lr}
        if outcome.skip:
            row["skipped"] = True
        else:
            others = {name: value for name, value in values.items() if name != "loss"}
            row |= {f"loss/{k}" if k in RESERVED else k: v for k, v in others.items()}
            row |= {"loss": values["loss"], "grad_norm": outcome.norm}
        row["examples"] = work.examples_so_far
        if self.setup.named_tasks:
            if not outcome.skip:
                carried = {f"task/{work.task}/{name}": value for name, value in values.items()}
            for name, share in work.shares.items():
                row[f"task/{name}/share"] = share
                row[f"task/{name}/examples"] = self.state.progress.examples.get(name, 0)
        unit = self.setup.tasks[work.task].unit
        self.session.logger.record(
            row, seconds, examples=work.examples, count=work.count, unit=unit, carried=carried
        )

    def _stride(self) -> int:
        """Steps until something needs the host."""
        if (stride := self.module.updater.stride) == 1:
            return 1
        state, step, config = self.state, self.state.step, self.state.config
        periods = (config.anchor_every, config.eval_every, config.save_every, config.keep_every)
        fixed = [state.plan.total, *(due.step for due in self.session.steering.agenda)]
        fixed += [command["at"] for command in state.progress.scheduled]
        for ahead in range(step + 1, step + stride):
            if ahead in fixed or any(intervals.on_step(p, ahead) for p in (stride, *periods)):
                return ahead - step
        return stride

    def _ends_interval_in_epochs(self) -> bool:
        state, config = self.state, self.state.config
        if self.module.updater.stride == 1:
            return False  # there is a boundary after every step anyway
        periods = ("1epoch", config.eval_every, config.save_every, config.keep_every)
        return any(state.is_due(period) for period in periods if intervals.epochs(period))

    def _run_out(self) -> None:
        state = self.state
        state.progress.exhausted = state.unsaved = True
        if state.plan.total is not None:
            console.warn(f"The data ran out after {state.step} of {state.plan.total} steps.")

    def _roll_back(self, cause: str) -> None:
        session = self.session
        session.logger.flush()
        catalog = session.checkpointer.settled_catalog()
        message = history.roll_back(self.state, session.journal, catalog, cause, session.new_id())
        session.hooks.trouble(message)
        session.go_back()

    def _rewind(self, step: int) -> str:
        if any(isinstance(task.data, Iterator) for task in self.setup.tasks.values()):
            raise BadInput("This run reads from an iterator, which cannot go back.")
        session, left = self.session, self.state.step
        catalog = session.checkpointer.settled_catalog()
        # Under the command's own id, one entry says both that it is done and where it turned.
        id = session.steering.applying or session.new_id()
        message = history.rewind(session.journal, catalog, session.world, left=left, to=step, id=id)
        session.go_back()
        return message

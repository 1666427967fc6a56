"""One start of a run: its parts, and what they share."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from steadyrun import console, events, lifeline
from steadyrun.config import Config
from steadyrun.control.journal import Entry, Journal
from steadyrun.control.signals import Signals
from steadyrun.control.status import Status
from steadyrun.control.watcher import Watcher
from steadyrun.folder import new_id
from steadyrun.run import debugger, own_scheduler, recovery, state
from steadyrun.run.average import Average
from steadyrun.run.best import Best
from steadyrun.run.evaluation import DEFAULT_BATCH_SIZE, in_eval_mode
from steadyrun.run.feed import Feed
from steadyrun.run.guard import Guard
from steadyrun.run.log import Log
from steadyrun.run.optimizers import Optimizers
from steadyrun.run.parallel import distribute
from steadyrun.run.plan import FUNCTION, Plan
from steadyrun.run.progress import Progress
from steadyrun.run.saving import Saver
from steadyrun.run.scoring import Scorer
from steadyrun.run.setup import Setup
from steadyrun.run.steering import Steering
from steadyrun.run.update import Buffers, Updater
from steadyrun.seeds import key
from steadyrun.store.reader import Reader
from steadyrun.world import World, pick_precision, seed_generators

Ending = Literal["finished", "stopped"]


class Trainer:
    journal: Journal  # set once the folder is locked

    def __init__(
        self, setup: Setup, handle: Any, world: World, signals: Signals, since: float
    ) -> None:
        self.setup, self.folder, self.handle = setup, setup.folder, handle
        self.world, self.signals, self.since = world, signals, since
        self.token = world.gather(new_id())[0]
        self.progress, self.guard, self.best = Progress(), Guard(), Best()
        self.feed = Feed(setup.tasks, setup.config, world)
        self.average = Average(setup.model)
        self.log = Log(self)
        self.scorer = Scorer(self)
        self.saver = Saver(self)
        self.steering = Steering(self)
        self.watcher = Watcher(self.folder, self.status)
        self._ids = 0

    def build(self, previous: Entry | None) -> None:
        """Put the model on its devices, make the optimizer, and settle what was left open."""
        setup = self.setup
        if not setup.model.training:  # else parts that the user put in eval mode stay so
            setup.model.train()
        self.parallel = distribute(setup.model, setup.config, self.world)
        self.optimizers = Optimizers(setup.optimizer, setup.model)

        config = self._settled(previous["given"] if previous else {})
        shares = {
            name: float(task.share) if isinstance(task.share, int | float) else FUNCTION
            for name, task in setup.tasks.items()
        }
        self.plan = Plan(config, shares, self.feed.epoch, self.feed.stride).measured(self.progress)
        self.average.follow(config.ema)
        self.has_own_scheduler = own_scheduler.is_present(setup, self.optimizers)
        if self.has_own_scheduler:
            own_scheduler.refuse_rivals(config)
            own_scheduler.warn_if_unsaved(setup)

        kind = Updater
        if self.world.device.type == "xla":
            from steadyrun.run.xla import MaskedUpdater as kind
        self.updater = kind(
            self.parallel, self.optimizers, self.average, self.feed, config, self.saver.writer.held
        )

    def _settled(self, before: Mapping[str, Any]) -> Config:
        """The config with open settings filled. What an earlier start chose by itself stands."""
        config, optimizers = self.setup.config, self.optimizers
        batch_size = config.batch_size or self.feed.own_batch_size or DEFAULT_BATCH_SIZE
        parameters = sum(p.numel() for p in self.setup.model.parameters())
        usual_interval = self.scorer.default_interval(batch_size, parameters)
        filled: dict[str, Any] = {
            "batch_size": batch_size,
            "lr": optimizers.own_lr,
            "weight_decay": optimizers.own_decay,
            "eval_every": before.get("eval_every", usual_interval),
            "precision": before.get("precision", pick_precision("auto", self.world.device)),
        }
        left_open = {k: v for k, v in filled.items() if getattr(config, k) in (None, "auto")}
        return replace(config, **left_open)

    def adopt(self, found: recovery.Recovery) -> None:
        """Take up the state that `recover` found, and cut the folder back to it."""
        manifest = found.manifest
        if self.world.is_chief:
            found.tidy()
        if manifest:
            state.restore(self, Reader(self.folder, manifest))
        self.log.open()
        self.saver.open(found.shelf, manifest)
        self.steering.open()
        for problem in found.damage.values():
            self.journal.append("damage", self.progress.step, problem=problem)
            self.trouble(f"{problem}. It is set aside; going on from step {self.progress.step}.")
        if self.best.step is not None and found.best is None:
            console.warn(
                f"The best weights, of step {self.best.step}, are lost. "
                "The next score counts as the best."
            )
            self.best.score = self.best.step = None

    def go_back(self) -> None:
        """After a rollback or a rewind, do what a resume would."""
        self.adopt(recovery.recover(self.folder, self.journal, self.world))

    @property
    def finished(self) -> bool:
        progress, plan = self.progress, self.plan
        reached = plan.total is not None and progress.step >= plan.total
        return reached or progress.exhausted or self.best.out_of_patience(plan.config)

    @property
    def ending(self) -> Ending | None:
        if self.finished and not self.scorer.due:
            return "finished"
        return "stopped" if self.steering.stopped else None

    def stopping(self) -> bool:
        """Whether this rank has reason to cut long work short."""
        lifeline.pulse()  # work that keeps asking is not stuck
        return bool(self.signals.stop or self.steering.exit_status or self.steering.out_of_time())

    def emit(self, event: events.Event) -> None:
        for name, hook in self.setup.hooks.items():
            self.before_user_code("hook", name, type(event).__name__, event.step)
            hook(self.handle, event)

    def before_user_code(self, *name: str | int) -> None:
        """It gets randomness of its own, and may change weights that a save is still copying."""
        self.saver.writer.wait_for_copy()
        seed_generators(key(self.setup.config.seed, self.progress.step, *name), self.world.device)

    def trouble(self, message: str) -> None:
        console.warn(message)
        self.emit(events.Trouble(self.progress.step, message))

    @contextlib.contextmanager
    def scoring_weights(self) -> Iterator[None]:
        """The model as it is scored and sampled. Nothing done inside reaches training."""
        self.saver.writer.wait_for_copy()
        buffers = Buffers(self.setup.model)
        buffers.remember()
        try:
            with in_eval_mode(self.setup.model), self.average.swapped_in(), self.parallel.agreed():
                yield
        finally:
            buffers.restore()

    def new_id(self) -> str:
        """An id for a journal entry that every rank makes."""
        self._ids += 1
        return f"{self.token}-{self._ids}"

    def debug(self) -> None:
        with self.log.display.hidden():
            debugger.enter(self.handle)

    def status(self) -> Status:
        """Called from the watcher's thread too, so it only reads."""
        reading, best, failure = self.log.reading(), self.best, self.saver.writer.failure
        foreseeable = not (
            self.finished or self.has_own_scheduler or callable(self.plan.config.schedule)
        )
        return Status(
            state="paused" if self.steering.paused else "running",
            step=reading.step,
            steps=reading.total,
            lr=self.plan.rate(reading.step) if foreseeable else reading.lr,
            loss=reading.loss,
            seconds_left=reading.seconds_left,
            best=None
            if best.step is None
            else {"metric": best.metric, "score": best.score, "step": best.step},
            saved=self.saver.last,
            pending=[f"{due.command} (at step {due.step})" for due in self.steering.agenda],
            message=f"waiting for the disk: {failure.strerror}" if failure else "",
        )

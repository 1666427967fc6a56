"""Where a run stands. Every part holds this one object, and a restore changes it in place."""

import copy
from collections.abc import Mapping
from typing import Any

from steadyrun.base import intervals
from steadyrun.config import Config
from steadyrun.step.best import Best
from steadyrun.step.guard import Guard, LossScale
from steadyrun.step.plan import Plan
from steadyrun.step.progress import Progress


class TrainState:
    def __init__(self, given: Config) -> None:
        self.given = given  # by this start; it has the functions that a checkpoint cannot hold
        self.plan = Plan(given, shares={}, epoch=None, stride=None)
        self.progress, self.guard, self.best = Progress(), Guard(), Best()
        self.loss_scale = LossScale()
        self.unsaved = False  # it has changed since the checkpoint of this step was taken

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def config(self) -> Config:
        """The settings in force, live changes included."""
        return self.plan.config

    @property
    def finished(self) -> bool:
        reached = self.plan.total is not None and self.step >= self.plan.total
        return reached or self.progress.exhausted or self.best.out_of_patience(self.config)

    def is_due(self, interval: intervals.Interval | None) -> bool:
        """Whether an interval in steps or in epochs ends here."""
        progress = self.progress
        return intervals.on_step(interval, progress.step) or intervals.on_epoch(
            interval, progress.epochs_before, progress.epochs
        )

    def pass_over(self, cursors: dict[str, int], tries: int, trouble: int) -> None:
        """After a rollback, go on with the data that follows the trouble."""
        self.progress.cursors = dict(cursors)
        self.guard.tries, self.guard.trouble = tries, trouble
        self.guard.anchor = self.step  # its checkpoint still names the anchor before
        self.guard.skips.clear()

    def state_dict(self) -> dict[str, Any]:
        """A copy, as another thread writes it later. The names of the fields are the format."""
        return copy.deepcopy(
            {
                "progress": vars(self.progress),
                "plan": self.plan.state(),
                "guard": vars(self.guard),
                "best": vars(self.best),
                "loss_scale": vars(self.loss_scale),
            }
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        saved = copy.deepcopy(saved)
        self.progress = Progress(**saved["progress"])
        self.plan = self.plan.restored(saved["plan"], self.progress, self.given)
        if self.plan.epoch and "epochs" not in saved["progress"]:  # saved by version 0.1.0
            done = self.progress.positions / self.plan.epoch
            self.progress.epochs = self.progress.epochs_before = done
        self.guard, self.best = Guard(**saved["guard"]), Best(**saved["best"])
        self.loss_scale = LossScale(**saved["loss_scale"])
        self.unsaved = False


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")

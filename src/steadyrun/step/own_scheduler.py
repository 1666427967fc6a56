"""A script's own `torch.optim.lr_scheduler`, which the run saves but cannot steer."""

from collections.abc import Collection

from torch.optim.lr_scheduler import LRScheduler

from steadyrun.base import console
from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.step.optimizers import Optimizers


def detect(
    optimizers: Optimizers, state: Collection[object], config: Config, *, hooks_save: bool
) -> bool:
    """Whether there is one. `state` is what the script saves beside the model."""
    if not optimizers.has_scheduler and not any(isinstance(x, LRScheduler) for x in state):
        return False
    check_no_schedule(config)
    # Anything with state may hold the scheduler, so only the absence of all is proof.
    if not state and not hooks_save:
        console.warn(
            "The optimizer has a scheduler that is not saved, so a resume would start it over. "
            'Give it to the run as state={"scheduler": scheduler}.'
        )
    return True


def check_no_schedule(config: Config, changed: Collection[str] = ()) -> None:
    if config.schedule != "constant":
        raise BadInput("The schedule would overrule this run's own scheduler. Leave one out.")
    if "lr" in changed:
        raise BadInput(
            "This run's own scheduler sets the rate, and would undo a change of lr. Keep the rate "
            "that the run began with; a run that uses Config's schedule instead can change it."
        )

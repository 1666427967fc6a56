"""A script's own `torch.optim.lr_scheduler`, which the run saves but cannot steer."""

from collections.abc import Collection

from torch.optim.lr_scheduler import LRScheduler

from steadyrun import console
from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.run.optimizers import Optimizers
from steadyrun.run.setup import Setup, has_state


def is_present(setup: Setup, optimizers: Optimizers) -> bool:
    saved = any(isinstance(thing, LRScheduler) for thing in setup.state.values())
    return saved or optimizers.has_scheduler


def warn_if_unsaved(setup: Setup) -> None:
    """Any thing with state may hold the scheduler, so only their absence is proof."""
    if not setup.state and not any(map(has_state, setup.hooks.values())):
        console.warn(
            "The optimizer has a scheduler that is not saved, so a resume would start it over. "
            'Give it to the run as state={"scheduler": scheduler}.'
        )


def refuse_rivals(config: Config, changed: Collection[str] = ()) -> None:
    if config.schedule != "constant":
        raise BadInput("The schedule would overrule this run's own scheduler. Leave one out.")
    if "lr" in changed:
        raise BadInput(
            "This run's own scheduler sets the rate, and would undo a change of lr. Keep the rate "
            "that the run began with; a run that uses Config's schedule instead can change it."
        )

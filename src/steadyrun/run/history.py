"""Going back: rollbacks that the guard decides on, and rewinds that the user asks for.

Both only journal the turn. The session then restores what the journal says, as a resume would.
"""

import shutil

from steadyrun.base import console, files
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, Diverged, Error
from steadyrun.restore import fork, recovery
from steadyrun.runtime.world import World
from steadyrun.step.state import TrainState
from steadyrun.store.catalog import CheckpointCatalog

_RESCUED = "before-rollback"

OFF_SWITCH = "If such a loss is meant, set spike_factor=0 (--spike-factor 0)."


def roll_back(
    state: TrainState, journal: Journal, catalog: CheckpointCatalog, cause: str, id: str
) -> str:
    """Turn to the last good anchor and the data after the trouble. Returns what to tell."""
    guard, step, config, folder = state.guard, state.step, state.config, catalog.folder
    rescued = folder.aside / _RESCUED
    remedy = "" if "not finite" in cause else f" {OFF_SWITCH}"
    if guard.tries >= config.rollbacks:
        journal.append("diverged", step, cause=cause, anchor=guard.anchor)
        kept = ""
        if rescued.is_dir():
            kept = f" The last checkpoint before the trouble is the run {rescued}."
        raise Diverged(
            f"Training diverged at step {step} ({cause}), and {guard.tries} rollbacks did not cure "
            f"it. The checkpoints hold finite weights.{kept} Check the data and the loss, or run "
            f"again with a lower --lr or with --clip.{remedy}"
        )

    def rescue() -> None:
        files.make_folder(folder.aside)
        shutil.rmtree(rescued, ignore_errors=True)
        fork.copy_run(folder, rescued, catalog, catalog.state_at(None))

    if journal.writes and guard.tries == 0 and catalog.state_at(None).step > guard.anchor:
        try:
            rescue()
        except (Error, OSError) as error:  # the rollback itself needs only the anchor
            reason = getattr(error, "strerror", None) or str(error).partition(". ")[0]
            console.warn(f"The last checkpoint before the rollback is not kept: {reason}.")
    tries, trouble = guard.tries + 1, max(guard.trouble, step)
    past = {"cursors": dict(state.progress.cursors), "tries": tries, "trouble": trouble}
    journal.append("rollback", step, id=id, to=guard.anchor, past=past, cause=cause)
    return (
        f"Step {step}: {cause}. Rolling back to step {guard.anchor} and passing over the data "
        f"since then (try {tries} of {config.rollbacks}).{remedy}"
    )


def rewind(
    journal: Journal, catalog: CheckpointCatalog, world: World, *, left: int, to: int, id: str
) -> str:
    """Turn from step `left` to the checkpoint of step `to`. Returns what to tell."""
    manifest = catalog.state_at(to)
    if damage := recovery.problems(catalog.folder, manifest, world):
        raise BadInput(f"Cannot rewind to step {to}: {next(iter(damage.values()))}.")
    # The flags of the running command still apply after the turn.
    journal.append("rewind", left, id=id, flags_stand=True, **fork.turn_to(manifest))
    return f"Back from step {left}. Its curve and checkpoints are in {catalog.folder.aside}."

"""Going back: rollbacks that the guard decides on, and rewinds that the user asks for."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from steadyrun import files
from steadyrun.errors import BadInput, Diverged
from steadyrun.run import fork, recovery

if TYPE_CHECKING:
    from steadyrun.run.trainer import Trainer

_RESCUED = "before-rollback"


def roll_back(trainer: Trainer, cause: str) -> None:
    """Return to the last good anchor, and go on with the data that follows the trouble."""
    guard, step, config = trainer.guard, trainer.progress.step, trainer.plan.config
    trainer.log.flush()
    shelf = trainer.saver.settled_shelf()
    rescued = trainer.folder.aside / _RESCUED
    if guard.tries >= config.rollbacks:
        trainer.journal.append("diverged", step, cause=cause, anchor=guard.anchor)
        kept = f" The last checkpoint before the trouble is the run {rescued}." * rescued.is_dir()
        raise Diverged(
            f"Training diverged at step {step} ({cause}), and {guard.tries} rollbacks did not cure "
            f"it. The checkpoints hold finite weights.{kept} Check the data and the loss, or run "
            "again with a lower --lr or with --clip."
        )

    def rescue() -> None:
        files.make_folder(trainer.folder.aside)
        shutil.rmtree(rescued, ignore_errors=True)
        fork.copy_run(trainer.folder, rescued, shelf, shelf.state_at(None))

    if trainer.world.is_chief and guard.tries == 0 and shelf.state_at(None).step > guard.anchor:
        files.persist(rescue, "keep the last checkpoint before the rollback")
    tries, trouble = guard.tries + 1, max(guard.trouble, step)
    past = {"cursors": dict(trainer.progress.cursors), "tries": tries, "trouble": trouble}
    trainer.journal.append(
        "rollback", step, id=trainer.new_id(), to=guard.anchor, past=past, cause=cause
    )
    trainer.trouble(
        f"Step {step}: {cause}. Rolling back to step {guard.anchor} and passing over the data "
        f"since then (try {tries} of {config.rollbacks})."
    )
    trainer.go_back()


def pass_over(trainer: Trainer, cursors: dict[str, int], tries: int, trouble: int) -> None:
    trainer.progress.cursors = dict(cursors)
    trainer.guard.tries, trainer.guard.trouble = tries, trouble
    trainer.guard.anchor = trainer.progress.step  # its checkpoint still names the one before
    trainer.guard.skips.clear()


def rewind(trainer: Trainer, step: int) -> str:
    if any(isinstance(task.data, Iterator) for task in trainer.setup.tasks.values()):
        raise BadInput("This run reads from an iterator, which cannot go back.")
    manifest = trainer.saver.settled_shelf().state_at(step)
    if damage := recovery.problems(trainer.folder, manifest, trainer.world):
        raise BadInput(f"Cannot rewind to step {step}: {next(iter(damage.values()))}.")
    left = trainer.progress.step
    # The command line that is running still says what it says, so its flags stand.
    trainer.journal.append(
        "rewind", left, id=trainer.new_id(), flags_stand=True, **fork.turn_to(manifest)
    )
    trainer.go_back()
    return f"Back from step {left}. Its curve and checkpoints are in {trainer.folder.aside}."

"""Settings that a start gives differently from the start before. They become a journaled `set`."""

from dataclasses import asdict
from typing import Any

from steadyrun import console, files
from steadyrun.control import commands
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Inbox
from steadyrun.run import actions
from steadyrun.run.progress import Progress
from steadyrun.run.trainer import Trainer
from steadyrun.store.manifest import Manifest
from steadyrun.store.shelf import Shelf


def changed_flags(
    trainer: Trainer, manifest: Manifest | None, given: dict[str, Any]
) -> dict[str, Any]:
    """The changes, checked against the run. A live `set` stands until its own flag changes."""
    journal = trainer.journal
    last = journal.last("start", "fork", "replay")
    if not manifest or not last or last["kind"] == "replay":
        return {}
    was = dict(last["given"])
    for entry in journal.entries[journal.entries.index(last) :]:
        if entry.get("origin") == "flag":  # of a start that died between its two entries
            was |= entry["values"]
    changes = {name: value for name, value in given.items() if was.get(name, value) != value}
    if changes:
        loop = manifest.state["loop"]
        progress = Progress(**loop["progress"])
        plan = trainer.plan.restored(loop["plan"], progress, trainer.setup.config)
        actions.changed_plan(trainer, plan, progress, changes)
    return changes


def retry_after_divergence(trainer: Trainer, shelf: Shelf, changes: dict[str, Any]) -> bool:
    """New settings for a run that diverged apply from its anchor, with its rollbacks renewed."""
    failure = trainer.journal.last("start", "rollback", "diverged")
    if not failure or failure["kind"] != "diverged":
        return False
    anchor = shelf.find("step", failure["anchor"])
    queued = trainer.world.on_chief(Inbox(trainer.folder).waiting)
    if not anchor or not (changes or queued):
        return False
    past = {"cursors": anchor.state["loop"]["progress"]["cursors"], "tries": 0, "trouble": 0}
    details = {"to": anchor.step, "past": past, "cause": "new settings after divergence"}
    trainer.journal.append("rollback", failure["step"], id=trainer.new_id(), **details)
    console.say(f"The run diverged, so the new settings apply from its anchor, step {anchor.step}.")
    return True


def journal_flags(trainer: Trainer, step: int, changes: dict[str, Any]) -> None:
    if not changes:
        return
    flags = Command("set", values=changes, origin="flag", id=trainer.new_id())

    def override_queued() -> None:
        inbox = Inbox(trainer.folder)
        for queued in inbox.waiting():
            if (trimmed := commands.without(queued, flags)) != queued:
                inbox.put(trimmed) if trimmed.values else inbox.withdraw(queued)

    if trainer.world.is_chief:
        files.persist(override_queued, "amend the inbox")
    trainer.journal.append("command", step, **asdict(flags), lasting=True)

"""Settings that a start gives differently from the start before. They become a journaled `set`."""

from dataclasses import asdict
from typing import Any

from steadyrun.base import console, files
from steadyrun.control import commands
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Inbox
from steadyrun.control.journal import Journal
from steadyrun.runtime.world import World
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.manifest import Manifest


def find(journal: Journal, given: dict[str, Any]) -> dict[str, Any]:
    """A live `set` stands until its own flag changes, so flags are held against flags alone."""
    last = journal.last("start", "fork", "replay")
    if not last or last["kind"] == "replay":
        return {}
    was = dict(last["given"])
    for entry in journal.entries[journal.entries.index(last) :]:
        if entry.get("origin") == "flag":  # of a start that died between its two entries
            was |= entry["values"]
    return {name: value for name, value in given.items() if was.get(name, value) != value}


def retry_after_divergence(
    journal: Journal, catalog: CheckpointCatalog, world: World, changes: dict[str, Any], id: str
) -> bool:
    """New settings for a run that diverged apply from its anchor, with its rollbacks renewed."""
    failure = journal.last("start", "rollback", "diverged")
    if not failure or failure["kind"] != "diverged":
        return False
    anchor = catalog.find("step", failure["anchor"])
    queued = world.on_chief(Inbox(catalog.folder).waiting)
    if not anchor or not (changes or queued):
        return False
    past = {"cursors": anchor.state["loop"]["progress"]["cursors"], "tries": 0, "trouble": 0}
    details = {"to": anchor.step, "past": past, "cause": "new settings after divergence"}
    journal.append("rollback", failure["step"], id=id, **details)
    console.say(f"The run diverged, so the new settings apply from its anchor, step {anchor.step}.")
    return True


def record(
    journal: Journal, inbox: Inbox, manifest: Manifest, changes: dict[str, Any], id: str
) -> None:
    """They take effect where the checkpoint `manifest` stands."""
    flags = Command("set", values=changes, origin="flag", id=id)

    def override_queued() -> None:
        for queued in inbox.waiting():
            trimmed = commands.without(queued, flags)
            if trimmed == queued:
                continue
            if trimmed.values:
                inbox.put(trimmed)
            else:
                inbox.withdraw(queued)

    if journal.writes:
        files.retry_write(override_queued, "amend the inbox")
    late = {"past_end": True} if manifest.state["loop"]["progress"].get("past_end") else {}
    journal.append("command", manifest.step, **asdict(flags), lasting=True, **late)

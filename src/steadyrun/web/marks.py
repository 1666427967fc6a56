"""The journal as marks on the curves: what was done to a run, and what befell it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from steadyrun.control.commands import Command, pending_commands
from steadyrun.control.journal import TURNS, Entry
from steadyrun.web.changes import standing_changes

_MOST = 500  # of each kind, the latest


@dataclass(frozen=True)
class Mark:
    step: int
    kind: str  # change, command, restart, skip, rollback, rewind, trouble or end
    text: str
    time: str
    undone: bool = False  # the run has gone back past it, or it was replaced or refused
    planned: bool = False  # it takes effect when the run reaches its step


def marks(entries: Sequence[Entry]) -> list[Mark]:
    """In the journal's order."""
    found: dict[tuple[str, bool], list[tuple[int, Mark]]] = {}
    for index, mark in _judged(entries):
        found.setdefault((mark.kind, mark.undone), []).append((index, mark))
    kept = dict(pair for of_kind in found.values() for pair in of_kind[:_MOST])
    return [kept[index] for index in sorted(kept)]


def _judged(entries: Sequence[Entry]) -> Iterator[tuple[int, Mark]]:
    """From the last to the first, as what becomes of an entry depends on those after it."""
    pending = {due.command.id: due for due in pending_commands(entries)}
    changes = standing_changes(entries)
    first_start = next((entry for entry in entries if entry["kind"] == "start"), None)
    happened: dict[str, bool] = {}  # of each scheduled command that has had its turn
    parting = math.inf  # the earliest step at which a later entry begins another history
    for index, entry in reversed(list(enumerate(entries))):
        if entry is not first_start and (mark := _mark(entry)):
            sent = entry["kind"] == "command" and entry["origin"] != "hook"
            if due := changes.get(index):
                mark = replace(mark, step=due.step, text=str(due.command), planned=True)
            elif entry.get("name") == "set":
                mark = replace(mark, undone=True)
            elif sent and (due := pending.get(entry["id"])):
                mark = replace(mark, step=due.step, planned=True)
            elif sent and (entry["lasting"] or entry["at"] is not None):
                mark = replace(mark, undone=not happened.get(entry["id"]))
            else:
                mark = replace(mark, undone=parting < mark.step)
            yield index, mark
        if entry["kind"] in ("done", "refused"):
            stands = entry["kind"] == "done" and entry["step"] <= parting
            happened.setdefault(entry["command"], stands)
        elif entry["kind"] in TURNS:
            parting = min(parting, entry["to"])
        elif entry.get("lasting"):  # after a kill, it may come before steps that were once made
            parting = min(parting, entry["step"])


def _mark(entry: Entry) -> Mark | None:
    step = entry["step"]
    match entry:
        case {"kind": "command", "name": "rewind"}:
            return None  # it has an entry of its own
        case {"kind": "command", "name": "stop", "origin": "signal" | "timer" as origin}:
            kind, text = "command", f"stop ({origin})"
        case {"kind": "command"}:
            kind, text = "change" if entry["lasting"] else "command", str(Command.of(entry))
        case {"kind": "start"}:
            kind, text = "restart", "restart"
        case {"kind": "fork" | "replay" as how}:
            kind, text = "restart", f"{how} of {entry['source']}"
        case {"kind": "skip"}:
            kind, text = "skip", f"skipped: {entry['cause']}"
        case {"kind": "rollback"}:
            kind, text = "rollback", f"rollback from {step:,}: {entry['cause']}"
            step = entry["to"]
        case {"kind": "rewind"} if entry["to"] != step:
            kind, text, step = "rewind", f"rewind from {step:,}", entry["to"]
        case {"kind": "diverged" | "damage" | "refused" as trouble}:
            why = entry.get("cause") or entry.get("problem") or entry.get("reason")
            kind, text = "trouble", f"{trouble}: {why}"
        case {"kind": "patience"}:
            kind, text = "end", "out of patience"
        case {"kind": "end"}:
            kind, text = "end", ": ".join(filter(None, (entry["state"], entry["message"])))
        case _:
            return None
    return Mark(step, kind, text, entry["time"])

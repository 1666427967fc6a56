"""The journal as marks on the curves: what was done to a run, and what befell it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from steadyrun.control.commands import Command, pending_commands
from steadyrun.control.journal import TURNS, Entry

_MOST = 500  # of each kind, the latest


@dataclass(frozen=True)
class Mark:
    step: int
    kind: str  # change, command, restart, skip, rollback, rewind, trouble or end
    text: str
    time: str
    undone: bool = False  # the run has gone back past it


def marks(entries: Sequence[Entry]) -> list[Mark]:
    """In the journal's order."""
    stands = {due.command.id: due for due in pending_commands(entries)}
    first_start = next((entry for entry in entries if entry["kind"] == "start"), None)
    found: dict[str, list[tuple[int, Mark]]] = {}
    back_to: list[int] = []  # where the turns after this entry went
    for index, entry in reversed(list(enumerate(entries))):
        if entry is not first_start and (mark := _mark(entry)):
            mark = replace(mark, undone=any(step < mark.step for step in back_to))
            if entry["kind"] == "command" and (due := stands.get(entry["id"])):
                # It may have outlived a turn, or been overridden after a crash.
                overridden = due.command.name == "set" and not due.command.values
                mark = replace(mark, step=due.step, undone=overridden)
            elif mark.kind == "change" and entry["origin"] != "hook":
                mark = replace(mark, undone=True)
            found.setdefault(mark.kind, []).append((index, mark))
        if entry["kind"] in TURNS:
            back_to.append(entry["to"])
    kept = dict(pair for of_kind in found.values() for pair in of_kind[:_MOST])
    return [kept[index] for index in sorted(kept)]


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

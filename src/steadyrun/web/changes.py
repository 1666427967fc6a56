"""The changes of settings that reach a run's weights, read from its journal."""

from collections.abc import Sequence
from dataclasses import replace

from steadyrun.control.changes import untouched
from steadyrun.control.commands import Command, Due, pending_commands
from steadyrun.control.journal import TURNS, Entry


def standing_changes(entries: Sequence[Entry]) -> dict[int, Due]:
    """Each `set` of the surviving history or its future, by its index, in order of effect.

    A value that another `set` replaces at the same step is never used, and is left out.
    """
    from_hooks: dict[int, Due] = {}
    for index, entry in enumerate(entries):
        if entry["kind"] in TURNS:
            from_hooks = {i: due for i, due in from_hooks.items() if due.step <= entry["to"]}
        elif entry.get("origin") == "hook" and entry["name"] == "set":
            from_hooks[index] = Due(entry["step"], Command.of(entry), entry["step"])
    index_of = {entry.get("id"): index for index, entry in enumerate(entries)}
    sent = {index_of[d.command.id]: d for d in pending_commands(entries) if d.command.name == "set"}

    # At a boundary, the hooks' commands are applied first.
    ordered = sorted((from_hooks | sent).items(), key=lambda pair: pair[1].step)
    used, later = {}, dict[int, dict[str, object]]()
    for index, due in reversed(ordered):
        replaced = later.setdefault(due.step, {})
        if values := untouched(due.command.values, replaced):
            used[index] = replace(due, command=replace(due.command, values=values))
        replaced |= values
    return dict(reversed(used.items()))

"""The sender's side of a command."""

import math
import time
from dataclasses import replace
from typing import Any

from steadyrun.control import changes, lock
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Answer, Inbox
from steadyrun.control.journal import Journal
from steadyrun.control.status import loop_variables, status
from steadyrun.errors import BadInput, Error
from steadyrun.store.folder import Folder, Location

_POLL_SECONDS = 0.02


def send(
    run: Location,
    command: str,
    /,
    *args: Any,
    at: int | None = None,
    timeout: float | None = None,
    **values: Any,
) -> Answer:
    """Send a command to the trainer of `run`, and wait for its answer.

    `send(run, "set", lr=1e-4)`, `send(run, "rewind", 500)`, `send(run, "stop", at=2000)`.
    A refusal raises `BadInput`. A `set` for a run that is not alive waits for its next start,
    and its answer's `step` is None; any other command then raises `Error`.
    """
    folder = Folder.existing(run)
    request = Command.from_words(command, args, values=values, at=at)
    if request.name == "set":
        request = replace(request, values=changes.parse(request.values, loop_variables(folder)))
    elif not (current := status(run)).alive and not lock.is_held(folder):
        raise _not_alive(folder, current.state)
    inbox = Inbox(folder)
    try:
        request = inbox.post(request)
    except OSError as error:
        raise Error(f"Cannot write to {folder.inbox}: {error.strerror}.") from None
    answer = _await(folder, inbox, request, math.inf if timeout is None else timeout)
    if answer.refused:
        raise BadInput(answer.message)
    return answer


def _await(folder: Folder, inbox: Inbox, request: Command, timeout: float) -> Answer:
    deadline = time.monotonic() + timeout
    while True:
        # A trainer holds the lock a little before and after the time that its status tells of.
        held, current = lock.is_held(folder), status(folder.path)
        if answer := inbox.collect(request):
            return answer
        if not (held or current.alive):
            break
        if time.monotonic() > deadline:
            raise Error(f"{folder} has not answered in {timeout:g} s. The command is still queued.")
        time.sleep(_POLL_SECONDS)
    # The trainer may have died between journaling the command and answering.
    entry = next((e for e in Journal(folder).entries if e.get("id") == request.id), None)
    if entry is None and request.name == "set":
        return Answer(None, f"{folder} is not alive; this takes effect at its next start.")
    inbox.withdraw(request)
    if entry and (entry.get("lasting", True) or request.at is not None):
        return Answer(entry["step"], "The trainer has ended since; the command stands.")
    raise _not_alive(folder, current.state)


def _not_alive(folder: Folder, state: str) -> Error:
    return Error(f"{folder} is not alive: it is {state}. Start it again, then send the command.")

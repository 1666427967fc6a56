"""Run the command on ranks that are forked warm, kill it on its way, and compare its end."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from pathlib import Path

from steadyrun.base import heartbeat
from steadyrun.store.folder import Folder
from tests import support, toy
from tests.durability.processes import Child, command_line


@contextlib.contextmanager
def started(words, ranks=1, *, hold_at=None):
    """The processes of `steadyrun WORDS...`, rank 0 first. They are killed on the way out.

    They make no step after `hold_at`, so that a kill cannot come too late.
    """
    with tempfile.TemporaryDirectory() as place, contextlib.ExitStack() as stack:
        children = []
        for rank in range(ranks):
            work = words, rank, ranks, place, hold_at
            children.append(Child(Path(place, f"{rank}.txt"), _rank, work, {}))
            stack.callback(children[-1].kill_group)
        yield children


def finish(words, ranks=1):
    """Run the command to its end, and return what it said."""
    if ranks == 1:
        return support.cli(*words).err
    with started(words, ranks) as children:
        return "".join(child.finish() for child in children)


def kill_after(words, run, step, ranks=1):
    """Start the command in `run`, and kill it within ten steps after `step`."""
    with started((*words, "--run", run), ranks, hold_at=step + 10) as (chief, *_):
        chief.until_step(run, step)
        chief.until(lambda: len(list(Folder(run).checkpoints.glob("step-*.json"))) > 1)
    assert step <= support.rows(run)[-1]["step"] <= step + 10


def assert_survives_a_kill(folder, train, ranks, before_resume=lambda: None):
    """`train` is a command without --run, of more than twenty steps."""
    whole, killed = folder / "whole", folder / "killed"
    command = (*train, "--threads", 1, "--save-every", 7, "--log-every", 1)
    finish((*command, "--run", whole), ranks)
    kill_after(command, killed, 10, ranks)
    assert len(support.rows(killed)) < len(support.rows(whole))
    before_resume()
    assert "Resuming" in finish((*command, "--run", killed), ranks)
    support.assert_identical(whole, killed)


def _rank(words, rank, ranks, place, hold_at):
    from steadyrun.recipes.launch import assembly

    if ranks > 1:
        os.environ |= {
            "RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            heartbeat.MEETING_PLACE: f"file://{place}/store",
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
    if hold_at is not None:
        hold = toy.on_step(hold_at, lambda run: threading.Event().wait())
        assembly.fit = functools.partial(assembly.fit, hooks={"hold": hold})
    command_line(words)

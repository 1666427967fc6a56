"""Habits of other systems: NFS, and Python's way of starting processes on a Mac."""

import multiprocessing
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from steadyrun.store import writer
from steadyrun.store.manifest import Manifest
from tests import toy
from tests.ranks import sentences

pytestmark = pytest.mark.slow


def on_nfs(folder):
    """Returns the names that were looked up too early, which NFS would go on denying."""
    too_early, read, write = [], Manifest.read, writer.Writer._write

    def look_up(path):
        if not Path(path).exists():
            too_early.append(path)
        return read(path)

    def slowly(*args):
        time.sleep(0.1 * sentences.rank())
        return write(*args)

    with (
        mock.patch.object(Manifest, "read", look_up),
        mock.patch.object(writer.Writer, "_write", slowly),
    ):
        sentences.train(folder, steps=2)
    return too_early


def test_the_chief_never_looks_for_a_ranks_list_before_it_is_there(tmp_path, ranks):
    assert ranks(2, on_nfs, tmp_path / "run").results() == [[], []]


def signal_spawned_workers(folder):
    multiprocessing.set_start_method("spawn", force=True)

    def signal_them(run):
        [worker] = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGINT)
        os.kill(worker.pid, signal.SIGTERM)

    toy.run(folder, steps=30, loader_workers=1, hooks={"signal": toy.on_step(1, signal_them)}).fit()


def test_spawned_loader_workers_outlive_a_signal(tmp_path, spawn):
    program = f"from {__name__} import signal_spawned_workers as f; f({str(tmp_path / 'run')!r})"
    assert "Finished at step 30" in spawn("-c", program).finish()

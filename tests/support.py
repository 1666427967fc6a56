"""What many tests need: running the command, waiting, and comparing runs."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*args, status=0):
    """Run `steadyrun ARGS...` in this process, and check its exit status unless that is None."""
    from steadyrun.cli.main import run_command

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        outcome = Outcome(run_command([str(arg) for arg in args]), out.getvalue(), err.getvalue())
    assert status in (None, outcome.status), outcome
    return outcome


class Process(subprocess.Popen):
    """`python ARGS...` in a group of its own, with both outputs in one file."""

    def __init__(self, args, log, env=None, **options):
        self.log = log
        with log.open("wb") as file:
            super().__init__(
                [sys.executable, *map(str, args)],
                stdout=file,
                stderr=file,
                env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, **options},
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def finish(self, status=0):
        assert self.wait(240) == status, self.output
        return self.output

    def until(self, condition):
        """Wait for `condition`, failing at once if the process ends first."""

        def met():
            ended = self.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(met)

    def until_step(self, run, step):
        self.until(lambda: any(row["step"] >= step for row in rows(run)))

    def kill_group(self):
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def lines(path):
    """The whole lines of a JSON Lines file that may be growing."""
    content = path.read_bytes() if path.exists() else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


def rows(run):
    return lines(Path(run) / "metrics.jsonl")


def journal(run, kind=None):
    return [entry for entry in lines(Path(run) / "journal.jsonl") if kind in (None, entry["kind"])]


def curve(run):
    """The logged values that do not depend on the clock."""
    return [
        {k: v for k, v in row.items() if not k.endswith("_per_s") and not k.startswith("time/")}
        for row in rows(run)
    ]


def saved_bytes(run):
    """The step and the bytes of every tensor in a run's newest checkpoint."""
    from steadyrun.runtime.tensors import raw_bytes
    from steadyrun.store.catalog import CheckpointCatalog
    from steadyrun.store.folder import Folder
    from steadyrun.store.reader import Reader

    folder = Folder(run)
    manifest = CheckpointCatalog(folder).states()[-1]
    reader = Reader(folder, manifest)
    reader.verify()
    return manifest.step, {name: bytes(raw_bytes(reader.read(name))) for name in manifest.tensors}


def assert_identical(run, other):
    """The same weights, optimizer state, averages and logged values."""
    (step, tensors), (other_step, other_tensors) = saved_bytes(run), saved_bytes(other)
    assert step == other_step
    assert tensors.keys() == other_tensors.keys()
    assert [name for name in tensors if tensors[name] != other_tensors[name]] == []
    assert curve(run) == curve(other)

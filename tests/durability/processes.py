"""Real processes that cost milliseconds: forks of one that has imported torch and nothing more."""

import contextlib
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from steadyrun.hooks import mirror
from steadyrun.session import checkpointer
from steadyrun.store import plot
from tests import toy
from tests.support import rows, wait_until

_WARM = ["pytest", "torch._dynamo", "tensorboard.compat.proto.event_pb2", "steadyrun.run.run"]
_WARM += ["steadyrun.hooks.mirror", "s3fs"]


class Child:
    """`function(*args, **options)` in a process group of its own, with its output in a file."""

    def __init__(self, log, function, args, options):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_WARM)
        self._log = log
        log.touch()
        work = log, dict(os.environ), function, args, options
        self._process = context.Process(target=_main, args=work)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        return self._process.is_alive()

    def finish(self, status=0):
        wait_until(lambda: not self.alive)
        assert self._process.exitcode == status, self.output
        return self.output

    def until(self, condition):
        """Wait for `condition`, failing at once if the process ends first."""

        def met():
            ended, result = not self.alive, condition()
            assert result or not ended, self.output
            return result

        wait_until(met)

    def until_step(self, run, step):
        self.until(lambda: any(row["step"] >= step for row in rows(run)))

    def send(self, number):
        os.kill(self.pid, number)

    def freeze(self):
        """Return once every thread has stopped, which on a busy machine can take a while."""

        def has_stopped():
            with contextlib.suppress(OSError):  # a thread has ended meanwhile
                threads = Path(f"/proc/{self.pid}/task").glob("*/stat")
                return all(t.read_text().rpartition(") ")[2][0] in "TZ" for t in threads)

        with contextlib.suppress(ProcessLookupError):
            self.send(signal.SIGSTOP)
            wait_until(has_stopped)

    def thaw(self):
        with contextlib.suppress(ProcessLookupError):
            self.send(signal.SIGCONT)

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def allow_for_a_slow_machine(set_attribute):
    """A slow disk may cost a run a periodic save, or a command its copy. Tests count on both."""
    set_attribute(checkpointer, "_GRACE_SECONDS", 120)
    set_attribute(mirror, "_COMMAND_SECONDS", 50)


def command_line(words):
    from steadyrun.cli import main

    sys.argv[1:] = map(str, words)
    main.main()


def train(folder, *, hold_at=None, **options):
    """A toy run. After step `hold_at` it makes the file `held` beside it, and waits for `go`."""

    def hold(run):
        (folder.parent / "held").touch()
        wait_until((folder.parent / "go").exists)

    toy.run(folder, hooks={"hold": toy.on_step(hold_at, hold)}, **options).fit()


def _main(log, environment, function, args, options):
    os.setsid()
    os.environ.clear()  # the server has that of whichever test was the first to need it
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    fd = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    plot.draw = lambda folder: b"picture"
    allow_for_a_slow_machine(setattr)
    function(*args, **options)

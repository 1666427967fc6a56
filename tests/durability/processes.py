"""Real processes that cost milliseconds: forks of one that has imported torch and nothing more."""

import contextlib
import multiprocessing
import os
import signal

from steadyrun.store import plot
from tests import toy
from tests.support import wait_until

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
        wait_until(lambda: not self.alive or condition())
        assert condition(), self.output

    def send(self, number):
        os.kill(self.pid, number)

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def train(folder, *, hold_at=None, **options):
    """A toy run. After step `hold_at` it makes the file `held` beside it, and waits for `go`."""

    def hold(run):
        (folder.parent / "held").touch()
        wait_until((folder.parent / "go").exists)

    toy.run(folder, hooks={"hold": toy.on_step(hold_at, hold)}, **options).fit()


def _main(log, environment, function, args, options):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    fd = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    plot.draw = lambda folder: b"picture"
    function(*args, **options)

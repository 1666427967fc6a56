"""Start the trainer's processes on this machine, pass signals on, and restart the dead.

torchrun would do for `--nproc`, but it kills its workers 30 s after a signal, whether or not they
have saved, and hides their exit status. The workers meet through `torch.distributed` all the same.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

from steadyrun import console, intervals, lifeline
from steadyrun.cli.choices import Launch
from steadyrun.lifeline import FINAL

SINCE = "STEADYRUN_SINCE"  # when this start began, so that a restart does not renew --max-time

_ON_PURPOSE = (0, 2, FINAL, 75, 130, 143)
_STRAGGLER_SECONDS = 10.0  # after one worker has failed, for the others to say why and leave


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    line: socket.socket


def supervise(words: Sequence[str], launch: Launch, since: float) -> int:
    workers: list[_Worker] = []
    asked: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if number != signal.SIGUSR1:
            asked.append(number)
        for worker in workers:
            worker.process.send_signal(number)

    with _handling(pass_on):
        for restarts_left in reversed(range(launch.restarts + 1)):
            try:
                workers.clear()
                port = _free_port()
                for rank in range(launch.nproc):
                    workers.append(_start(words, rank, launch.nproc, port, since))
                status = _wait(workers, launch)
            finally:
                for worker in workers:
                    worker.process.kill()
                    worker.process.wait()
                    worker.line.close()
            if status in _ON_PURPOSE:
                return 1 if status == FINAL else status
            if asked:
                return 128 + asked[0]
            how = f"signal {-status}" if status < 0 else f"status {status}"
            again = f" Starting it again ({restarts_left} left)." if restarts_left else ""
            console.warn(f"The trainer died with {how}.{again}")
    return 1


def _start(words: Sequence[str], rank: int, size: int, port: int, since: float) -> _Worker:
    ours, theirs = socket.socketpair()
    variables = {lifeline.VARIABLE: theirs.fileno(), SINCE: since}
    if size > 1:
        variables |= {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
        }
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}  # type: ignore[dict-item]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "steadyrun", *words],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would reach it twice: directly, and passed on
        )
    return _Worker(process, ours)


def _wait(workers: list[_Worker], launch: Launch) -> int:
    """The status that tells most: that of the first worker to fail, else 0."""
    limit = intervals.seconds(launch.hang_timeout) if launch.hang_timeout else None
    heard: float | None = None  # the clock starts with training: imports and tokenising are slow
    failure, failed_at = 0, 0.0
    while True:
        statuses = [worker.process.poll() for worker in workers]
        if not failure and (failure := next(filter(None, statuses), 0)):
            failed_at = time.monotonic()
        crashed = failure not in _ON_PURPOSE or failure == 2
        if None not in statuses or (crashed and time.monotonic() - failed_at > _STRAGGLER_SECONDS):
            return next((status for status in statuses if status in (2, FINAL)), failure)
        lines = [w.line for w, status in zip(workers, statuses, strict=True) if status is None]
        for line in select.select(lines, [], [], 0.05)[0]:
            if pulses := line.recv(4096):
                heard = None if pulses.endswith(lifeline.REST) else time.monotonic()
            else:
                time.sleep(0.01)  # it is closing down
        if limit and heard and time.monotonic() - heard > limit:
            console.warn(
                f"The trainer has made no progress in {console.duration(limit)}. Its stacks:"
            )
            for worker in workers:
                worker.process.send_signal(lifeline.DUMP_SIGNAL)
                worker.process.send_signal(signal.SIGCONT)
                time.sleep(0.3)
            return -signal.SIGKILL


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def _handling(handler: object) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    before = {number: signal.signal(number, handler) for number in numbers}  # type: ignore[arg-type]
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)

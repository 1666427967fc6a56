"""Start the trainer's processes on this machine, pass signals on, and restart the dead.

torchrun would do for `--nproc`, but it kills its workers 30 s after a signal, whether or not they
have saved, and hides their exit status. The workers meet through `torch.distributed` all the same.
"""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from steadyrun.base import console, heartbeat, intervals
from steadyrun.base.heartbeat import AGAIN, FINAL
from steadyrun.control.signals import handled
from steadyrun.errors import Interrupted
from steadyrun.recipes.launch.choices import Launch

SINCE = "STEADYRUN_SINCE"  # when this start began, so that a restart does not renew --max-time

_PROGRAM = (sys.executable, "-P", "-m", "steadyrun")  # -P: import nothing from the user's folder
_AGREED = (0, FINAL, 75, 129, 130, 143)  # once training has begun, all ranks end in these together
_BAD_INPUT, _OUT_OF_TIME = 2, 75
_STRAGGLER_SECONDS = 10.0  # after one worker has failed, for the others to say why and leave
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class _Worker:
    def __init__(self, command: Sequence[str], variables: Mapping[str, object]) -> None:
        self.began = self.resting = False  # whether it has reached the loop, and left it
        self.line, theirs = socket.socketpair()
        variables = {**variables, heartbeat.VARIABLE: theirs.fileno()}
        with theirs:
            self.process = subprocess.Popen(
                command,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # or Ctrl-C would reach it twice: directly, and passed on
            )

    @property
    def left_the_others(self) -> bool:
        """Whether it ended without them. They may then be waiting for it for ever."""
        status = self.process.returncode
        return status is not None and not (self.began and status in _AGREED)

    def listen(self) -> bool:
        """True if it has pulsed since the last call."""
        if not (select.select([self.line], [], [], 0)[0] and (pulses := self.line.recv(1 << 16))):
            return False
        self.began = True
        self.resting |= heartbeat.REST in pulses
        return True

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its loader processes too
        self.process.wait()
        self.line.close()


@contextlib.contextmanager
def one_time_limit() -> Iterator[float]:
    """Gives the time from which --max-time counts: that of the launcher's first attempt.

    torchrun takes a stop for a failure and starts its workers again. They then leave at once.
    """
    if not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        yield float(os.environ.get(SINCE, 0)) or time.time()
        return
    logs = Path(error_file).parents[2]  # of this torchrun, above those of each attempt and rank
    began, ended = logs / "steadyrun-began", logs / "steadyrun-out-of-time"
    if ended.exists():
        raise Interrupted(_OUT_OF_TIME)
    if not began.exists():
        began.touch()
    try:
        yield began.stat().st_mtime
    except Interrupted as stop:
        if stop.code == _OUT_OF_TIME:
            ended.touch()
        raise


def supervise(words: Sequence[str], launch: Launch, since: float) -> int:
    with _caught() as signals:
        for restarts_left in reversed(range(launch.restarts + 1)):
            status = AGAIN
            while status == AGAIN:
                with _started([*_PROGRAM, *words], launch.nproc, since) as workers:
                    status = _wait(workers, launch, signals)
            if status in (*_AGREED, _BAD_INPUT):
                return 1 if status == FINAL else status
            if stop := next((number for number in signals if number != signal.SIGUSR1), None):
                # These statuses promise a saved run. One that had not begun has nothing to lose.
                return 1 if any(worker.began for worker in workers) else 128 + stop
            how = f"signal {-status}" if status < 0 else f"status {status}"
            again = f" Starting it again ({restarts_left - 1} more after this)."
            console.warn(f"The trainer died with {how}.{again if restarts_left else ''}")
    return 1


@contextlib.contextmanager
def _started(command: Sequence[str], size: int, since: float) -> Iterator[list[_Worker]]:
    with contextlib.ExitStack() as stack:
        shared: dict[str, object] = {SINCE: since}
        if size > 1:
            # A file needs no free port, and with loopback no other machine can join in.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="steadyrun-"))
            shared |= {
                heartbeat.MEETING_PLACE: f"file://{folder}/store",
                "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", _LOOPBACK),
                "WORLD_SIZE": size,
                "LOCAL_WORLD_SIZE": size,
            }
        workers = []
        for rank in range(size):
            own = {"RANK": rank, "LOCAL_RANK": rank} if size > 1 else {}
            workers.append(_Worker(command, {**shared, **own}))
            stack.callback(workers[-1].close)
        yield workers


def _wait(workers: list[_Worker], launch: Launch, signals: list[int]) -> int:
    """The status that tells most: a refusal, else that of the first worker to fail, else 0."""
    limit = intervals.seconds(launch.hang_timeout) if launch.hang_timeout else math.inf
    failure, passed_on, heard, deadline = 0, 0, time.monotonic(), math.inf
    while True:
        statuses, now = [worker.process.poll() for worker in workers], time.monotonic()
        # A rank that waits for another is silent, so a pulse from any of them is progress.
        if [worker for worker in workers if worker.listen()]:
            heard = now
        failure = failure or next(filter(None, statuses), 0)
        if any(worker.left_the_others for worker in workers):
            deadline = min(deadline, now + _STRAGGLER_SECONDS)
        if None not in statuses or now > deadline:
            telling = (status for status in statuses if status in (_BAD_INPUT, FINAL, AGAIN))
            return next(telling, failure)
        watched = any(worker.began and not worker.resting for worker in workers)
        if watched and not failure and now - heard > limit:
            _show_stacks(workers, limit)
            return -signal.SIGKILL
        for number in signals[passed_on:]:
            passed_on += 1
            _pass_on(number, workers)
        time.sleep(0.05)


def _pass_on(number: int, workers: list[_Worker]) -> None:
    if number == signal.SIGUSR1:  # one save is enough, and it would kill a worker that is starting
        workers = [worker for worker in workers[:1] if worker.began]
    for worker in workers:
        worker.process.send_signal(number)


def _show_stacks(workers: list[_Worker], limit: float) -> None:
    console.warn(f"The trainer has made no progress in {console.duration(limit)}.")
    for worker in workers:
        worker.process.send_signal(signal.SIGCONT)
    time.sleep(0.25)  # a thawed process's threads all wake, and a dump can crash on one that runs
    for rank, worker in enumerate(workers):
        console.say(f"The stacks of rank {rank}:" if len(workers) > 1 else "Its stacks:")
        worker.process.send_signal(heartbeat.DUMP_SIGNAL)
        time.sleep(0.5)


@contextlib.contextmanager
def _caught() -> Iterator[list[int]]:
    """A list that grows by the number of each signal."""
    signals: list[int] = []
    before = {
        number: signal.signal(number, lambda number, frame: signals.append(number))
        for number in handled()
    }
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""A trainer's end of the socket to the process that supervises it, if there is one.

The trainer writes a byte whenever it gets on with something, so silence means a hang. It reads
only to see the socket close, so it never outlives its supervisor.
"""

import contextlib
import ctypes
import faulthandler
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

VARIABLE = "STEADYRUN_LIFELINE"
MEETING_PLACE = "STEADYRUN_MEETING_PLACE"  # where its workers find each other, as a URL
DUMP_SIGNAL = signal.SIGUSR2  # prints every thread's stack, even while Python is stuck
REST = b"z"  # silence from here on is no hang
FINAL = 3  # a worker's status for a failure that another try would meet again; shown as 1
AGAIN = 4  # and for one that it has mended, so that all ranks should start again

_PR_SET_PDEATHSIG = 1
# The others, which write the status or the mirror, go on while training is stuck.
_WORKING_THREADS = ("MainThread", "save")

_socket: socket.socket | None = None
_last_pulse = math.inf


def attach() -> bool:
    """Take up the socket named in the environment. False if this process is not supervised."""
    global _socket
    if VARIABLE not in os.environ:
        return _socket is not None
    _socket = socket.socket(fileno=int(os.environ.pop(VARIABLE)))
    _socket.set_inheritable(False)
    if sys.platform == "linux":  # the thread below cannot run in a stopped or stuck process
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.register(DUMP_SIGNAL, all_threads=True)
    threading.Thread(target=_exit_with_supervisor, args=(_socket,), daemon=True).start()
    return True


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Only inside is silence a hang: downloads, tokenising and last uploads take their time."""
    global _last_pulse
    _last_pulse = -math.inf
    pulse()
    try:
        yield
    finally:
        _last_pulse = math.inf
        _send(REST)


def pulse() -> None:
    global _last_pulse
    due = _socket is not None and time.monotonic() - _last_pulse > 0.05
    if due and threading.current_thread().name in _WORKING_THREADS:
        _last_pulse = time.monotonic()
        _send(b".")


def _send(byte: bytes) -> None:
    if _socket is not None:
        with contextlib.suppress(OSError):
            _socket.send(byte, socket.MSG_DONTWAIT)


def _exit_with_supervisor(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.recv(1)
    os._exit(1)

"""A trainer's end of the socket to the process that supervises it, if there is one.

The trainer writes a byte whenever it gets on with something, so silence means a hang. It reads
only to see the socket close, so it never outlives its supervisor.
"""

import contextlib
import faulthandler
import math
import os
import signal
import socket
import threading
import time

VARIABLE = "STEADYRUN_LIFELINE"
DUMP_SIGNAL = signal.SIGUSR2  # prints every thread's stack, even while Python is stuck
REST = b"z"  # silence from here on is no hang
FINAL = 3  # a worker's status for a failure that another try would meet again; shown as 1

_socket: socket.socket | None = None
_last_pulse = math.inf


def attach() -> bool:
    """Take up the socket named in the environment. False if this process is not supervised."""
    global _socket
    if VARIABLE not in os.environ:
        return _socket is not None
    _socket = socket.socket(fileno=int(os.environ.pop(VARIABLE)))
    faulthandler.register(DUMP_SIGNAL, all_threads=True)
    threading.Thread(target=_exit_with_supervisor, args=(_socket,), daemon=True).start()
    return True


def arm() -> None:
    """Begin to pulse. Until then silence is no hang: downloads and tokenising take their time."""
    global _last_pulse
    _last_pulse = 0.0
    pulse()


def disarm() -> None:
    global _last_pulse
    _last_pulse = math.inf
    if _socket is not None:
        with contextlib.suppress(OSError):
            _socket.send(REST, socket.MSG_DONTWAIT)


def pulse() -> None:
    global _last_pulse
    if _socket is not None and time.monotonic() - _last_pulse > 0.05:
        _last_pulse = time.monotonic()
        with contextlib.suppress(OSError):
            _socket.send(b".", socket.MSG_DONTWAIT)


def _exit_with_supervisor(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.recv(1)
    os._exit(1)

"""A trainer's end of the socket to the process that supervises it, if there is one.

The trainer writes a byte whenever it gets on with something, so silence means a hang. It reads
only to see the socket close, so it never outlives its supervisor.
"""

import contextlib
import os
import socket
import threading
import time

VARIABLE = "STEADYRUN_LIFELINE"

_socket: socket.socket | None = None
_last_pulse = 0.0


def attach() -> bool:
    """Take up the socket named in the environment. False if this process is not supervised."""
    global _socket
    if VARIABLE not in os.environ:
        return False
    _socket = socket.socket(fileno=int(os.environ.pop(VARIABLE)))
    threading.Thread(target=_exit_with_supervisor, args=(_socket,), daemon=True).start()
    return True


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

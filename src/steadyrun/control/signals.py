"""Signals become requests that the loop honours at its next step boundary."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from steadyrun.base import files


def handled() -> list[signal.Signals]:
    """The signals that steer a run. `nohup` has SIGHUP ignored, and it stays so."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *hangup]


class Signals:
    def __init__(self) -> None:
        self.stop: int | None = None  # the number of the signal that asked
        self.save = False
        self._interrupted = False
        self._process = os.getpid()

    def clear(self) -> None:
        self.stop, self._interrupted = None, False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catch signals, then put the old handlers back. Only the main thread can."""
        on_main = threading.current_thread() is threading.main_thread()
        numbers = handled() if on_main else []
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            with files.impatient(lambda: self.stop):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # forked by a hook, which may want to end it
            signal.signal(number, signal.SIG_IGN if number == signal.SIGUSR1 else signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGUSR1:
            self.save = True
            return
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.stop = self.stop or number

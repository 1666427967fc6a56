"""Work on a thread of its own, done again after each request and retried until it succeeds."""

import threading
import time
from collections.abc import Callable

from steadyrun.base import heartbeat

_LONGEST_RETRY = 30.0
_FAILING_SECONDS = 0.5  # enough for a drive that is back; an outage must not hold up training


class Uploader:
    """`on_change` gets the error when deliveries begin to fail, and None when they work again."""

    def __init__(
        self,
        deliver: Callable[[], None],
        on_change: Callable[[Exception | None], None] = lambda error: None,
    ) -> None:
        self.failing = False
        self._deliver, self._on_change = deliver, on_change
        self._asked = self._done = self._tried = 0
        self._wake, self._dismissed = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    @property
    def behind(self) -> bool:
        return self._done < self._asked

    def ask(self) -> None:
        self._asked += 1
        self._wake.set()

    def wait(self, seconds: float) -> None:
        """Wait for what was asked: at most `seconds`, and only until a try at it has failed."""
        deadline = time.monotonic() + (min(seconds, _FAILING_SECONDS) if self.failing else seconds)
        self._wait_until(lambda: time.monotonic() > deadline or self._tried == self._asked)

    def drain(self, seconds: float, is_under_way: Callable[[], bool]) -> None:
        """Retries are given `seconds`. A delivery that is under way may take any time."""
        deadline = time.monotonic() + seconds
        self._wait_until(
            lambda: time.monotonic() > deadline and self.failing and not is_under_way()
        )

    def dismiss(self) -> None:
        self._dismissed = True
        self._wake.set()

    def _wait_until(self, gives_up: Callable[[], bool]) -> None:
        while self.behind and not (self._dismissed or gives_up()):
            heartbeat.pulse()
            time.sleep(0.002)

    def _work(self) -> None:
        delay: float | None = None
        while self._wake.wait(delay) or delay:
            self._wake.clear()
            if self._dismissed:
                return
            asked = self._asked
            try:
                self._deliver()
            except Exception as error:  # each file system has errors of its own
                if not self.failing:
                    self._on_change(error)
                self.failing, delay = True, min(2 * (delay or 0.1), _LONGEST_RETRY)
            else:
                if self.failing and not self._dismissed:
                    self._on_change(None)
                self._done, self.failing, delay = asked, False, None
            self._tried = asked

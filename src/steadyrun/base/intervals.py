"""How often: a number of steps (500), a time ("30s", "15m", "2h") or "never"."""

import functools
import re
import time

Interval = int | str

_TIME = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


@functools.cache
def seconds(text: float | str) -> float:
    """The length of a time such as "15m". A bare number is seconds."""
    if not isinstance(text, str):
        length = float(text)
    elif match := _TIME.fullmatch(text.strip()):
        length = float(match[1]) * _SECONDS[match[2]]
    else:
        length = 0.0
    if length <= 0:
        raise ValueError("expected a time such as 30s, 15m or 2h")
    return length


def check_interval(interval: Interval) -> None:
    try:
        if interval != "never":
            seconds(interval)
    except ValueError:
        raise ValueError("expected a number of steps, a time such as 30s, or never") from None


def on_step(interval: Interval | None, step: int) -> bool:
    """Whether `interval` is a number of steps that divides `step`."""
    return isinstance(interval, int) and step % interval == 0


class Timer:
    """Tells when an interval that is a time has passed."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def passed(self, interval: Interval | None) -> bool:
        if not isinstance(interval, str) or interval == "never":
            return False
        return time.monotonic() - self._since >= seconds(interval)

"""How often: a number of steps (500) or epochs ("0.5epoch"), a time ("30s", "2h") or "never"."""

import functools
import math
import re
import time

Interval = int | str

_TIME = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)")
_EPOCHS = re.compile(r"(\d+\.?\d*|\.\d+)\s*epochs?")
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


@functools.cache
def epochs(interval: Interval | None) -> float | None:
    """The length of an interval such as "0.5epoch", or None for one of another kind."""
    match = _EPOCHS.fullmatch(interval.strip()) if isinstance(interval, str) else None
    return float(match[1]) if match and float(match[1]) > 1e-9 else None


def is_time(interval: Interval | None) -> bool:
    return isinstance(interval, str) and interval != "never" and not epochs(interval)


def check_interval(interval: Interval) -> None:
    try:
        if interval != "never" and not epochs(interval):
            seconds(interval)
    except ValueError:
        raise ValueError(
            "expected a number of steps, epochs such as 1epoch, a time such as 30s, or never"
        ) from None


def on_step(interval: Interval | None, step: int) -> bool:
    """Whether `interval` is a number of steps that divides `step`."""
    return isinstance(interval, int) and step % interval == 0


def on_epoch(interval: Interval | None, before: float, now: float) -> bool:
    """Whether `interval` is in epochs, and a multiple of it lies after `before`, up to `now`."""
    if not (length := epochs(interval)):
        return False
    slack = 1 + 1e-14  # 0.3 / 0.1 falls just short of 3
    return math.floor(now / length * slack) > math.floor(before / length * slack)


class Timer:
    """Tells when an interval that is a time has passed."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def passed(self, interval: Interval | None) -> bool:
        if interval is None or not is_time(interval):
            return False
        return time.monotonic() - self._since >= seconds(interval)

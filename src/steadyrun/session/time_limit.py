"""Stop early enough to save before `max_time` has passed."""

import time

from steadyrun.base import intervals


class TimeLimit:
    def __init__(self, max_time: float | str | None, since: float) -> None:
        self._limit = None if max_time is None else intervals.seconds(max_time)
        # The calendar clock may jump, so it only says how much had passed by now.
        self._since, self._near = time.monotonic() - max(time.time() - since, 0), False

    def is_near(self, step_seconds: float, save_seconds: float) -> bool:
        """Whether one more step and a save might pass it. Each start makes at least one step."""
        if self._limit is None or not step_seconds:
            return False
        margin = 1.5 * step_seconds + 2 * save_seconds + min(self._limit / 10, 2)
        # It stays true, because work that was cut short must be followed by the stop.
        self._near |= time.monotonic() - self._since + margin >= self._limit
        return self._near

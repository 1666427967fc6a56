"""Hooks made from other hooks."""

import traceback
from typing import Any

from steadyrun import events
from steadyrun.base import console, intervals
from steadyrun.base.settings import declarations
from steadyrun.config import Config
from steadyrun.run.run import Hook, Run
from steadyrun.runtime.world import PeerLost


def every(interval: intervals.Interval, hook: Hook) -> Hook:
    """Call `hook` with the `Step` event every so many steps, every "1epoch", or every "30s".

    A hook that goes by the clock should only report, or the run cannot be repeated.
    """
    return _Every(declarations(Config)["log_every"].parse(interval), hook)


def reporting(hook: Hook) -> Hook:
    """Wrap a hook that only reports: its errors are shown, and can never end the run."""
    return _Reporting(hook)


class _Wrapper:
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        """The state of the hook inside is saved as if it were not wrapped."""
        if name == "_hook":
            raise AttributeError(name)
        return getattr(self._hook, name)


class _Every(_Wrapper):
    def __init__(self, interval: intervals.Interval, hook: Hook) -> None:
        super().__init__(hook)
        self._interval, self._timer = interval, intervals.Timer()
        self._last: events.Step | None = None  # the last step of this start
        self._called = False

    def __call__(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Start):
            self._timer.restart()
            self._last, self._called = None, False
        if intervals.epochs(self._interval):
            self._by_epochs(run, event)
        elif isinstance(event, events.Step) and self._interval != "never":
            if isinstance(self._interval, int):
                due = intervals.on_step(self._interval, event.step)
            else:
                due = run.agree(self._timer.passed(self._interval))
            if due:
                self._hook(run, event)
                self._timer.restart()

    def _by_epochs(self, run: Run, event: events.Event) -> None:
        """The end of data without a length is found only after the `Step` event."""
        if isinstance(event, events.Step):
            self._last, self._called = event, False
        if isinstance(event, events.Step | events.Epoch) and not self._called:
            self._called = run._is_due(self._interval)
            if self._called:
                self._hook(run, self._last or event)


class _Reporting(_Wrapper):
    def __init__(self, hook: Hook) -> None:
        super().__init__(hook)
        self._shown: set[str] = set()

    def __call__(self, run: Run, event: events.Event) -> None:
        try:
            self._hook(run, event)
        except PeerLost:
            raise
        except (Exception, SystemExit) as error:
            # The same error at every step would bury everything else.
            if (place := "".join(traceback.format_tb(error.__traceback__))) not in self._shown:
                self._shown.add(place)
                details = "".join(traceback.format_exception(error))
                console.warn(
                    f"A hook that only reports failed at step {event.step}:\n{details}",
                    any_rank=True,
                )

"""`Loop`: the public face of a script's own loops, for the script and for its hooks."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from steadyrun import events
from steadyrun.base import console
from steadyrun.base.intervals import Interval
from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.loop import frames
from steadyrun.loop.actions import SETTINGS, check_intervals
from steadyrun.loop.contents import Contents
from steadyrun.loop.driver import Driver
from steadyrun.loop.lookout import Lookout
from steadyrun.loop.nest import Nest
from steadyrun.proof import trial
from steadyrun.session.identity import About
from steadyrun.store.folder import Folder, Location

T = TypeVar("T")


class Loop:
    """A folder for loops that you already have. Killed or not, they end with the same bits.

    Wrap the iterables of the loops that train, with `over` or `enumerate`. `state` names what
    they change: things with `state_dict` and `load_state_dict`, tensors, arrays, generators, and
    lists, dicts, sets and deques. `hooks` are called as `hook(loop, event)`. A signal, `max_time`
    or a `stop` command saves, and raises `Interrupted`. The other arguments are as in `Config`.
    """

    def __init__(
        self,
        folder: Location,
        *,
        state: Mapping[str, Any],
        hooks: Mapping[str, Callable[[Any, events.Event], object]] | None = None,
        about: About | None = None,
        save_every: Interval = Config.save_every,
        keep: int = Config.keep,
        keep_every: Interval = Config.keep_every,
        log_every: Interval = Config.log_every,
        max_time: float | str | None = None,
    ) -> None:
        for what, given in (("state", state), ("hooks", hooks or {})):
            if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
                raise BadInput(f"Expected {what} as a dict by name, not a {type(given).__name__}.")
        hooks = dict(hooks or {})
        for name, hook in hooks.items():
            if not callable(hook):
                raise BadInput(f"Expected the hook {name!r} to be a function of (loop, event).")
        config = Config(
            steps="forever",
            anchor_every=sys.maxsize,  # a Loop never rolls back
            save_every=save_every,
            keep=keep,
            keep_every=keep_every,
            log_every=log_every,
            max_time=max_time,
        )
        check_intervals(vars(config))
        self._contents = Contents(state, hooks)
        about, home = about or About(), Folder(trial.folder_for(folder))
        self._driver = Driver(home, config, self._contents, hooks, about, self)
        self._nest = Nest(self._driver, self._contents, Lookout(self._contents, about.unsaved))
        self._warned = False

    def over(self, iterable: Iterable[T]) -> Iterable[T]:
        """The items of `iterable`. After a resume, those from the saved place on."""
        return self._wrap(iterable, None)

    def enumerate(self, iterable: Iterable[T], start: int = 0) -> Iterable[tuple[int, T]]:
        """As `over`, with each item's number, which carries on after a resume."""
        return self._wrap(iterable, start)

    def variables(self, **values: Any) -> SimpleNamespace:
        """Saved values, as the attributes of one object. `send RUN set NAME=VALUE` changes one."""
        if taken := sorted(values.keys() & SETTINGS):
            raise BadInput(f"{taken[0]} is a setting of Loop. Give the variable another name.")
        return self._contents.declare(values)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Add numbers to the row of metrics of this step, or outside a step to the last one's."""
        self._driver.log({**values, **named} if values else named)

    @property
    def step(self) -> int:
        """Steps completed. A step is a turn of a wrapped loop in which no other one ran."""
        return self._driver.step

    # For hooks, as on `Run`, so that one hook can serve both

    @property
    def folder(self) -> Path:
        return self._driver.folder.path

    @property
    def is_chief(self) -> bool:
        """Whether this is rank 0. Hooks run on every rank."""
        return self._driver.world.is_chief

    def agree(self, flag: bool) -> bool:
        """True on every rank if `flag` is true on any. Every rank must call it."""
        return self._driver.world.any(flag)

    def _is_due(self, interval: Interval) -> bool:
        return self._driver.is_due(interval)

    def _wrap(self, iterable: Iterable[Any], start: int | None) -> "_Wrapped[Any]":
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise BadInput(f"Expected something to loop over, not a {type(iterable).__name__}.")

        def begin() -> Iterator[Any]:
            if not self._warned and (counter := frames.counter_around(sys._getframe(2))):
                self._warned = True
                console.warn(
                    f"{counter}() around a wrapped loop starts over after a resume. "
                    f"Put it inside, as in loop.over({counter}(...)), or use loop.enumerate."
                )
            return self._nest.turns(iterable, start)

        return _Wrapped(iterable, begin)


class _Wrapped(Generic[T]):
    """Only the `for` statement holds the iterator, so leaving the statement closes it at once."""

    def __init__(self, iterable: Any, begin: Callable[[], Iterator[T]]) -> None:
        self._iterable, self._begin = iterable, begin

    def __iter__(self) -> Iterator[T]:
        return self._begin()

    def __len__(self) -> int:
        """For progress bars."""
        return len(self._iterable)

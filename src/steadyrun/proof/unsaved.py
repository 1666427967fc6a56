"""Find what changes from step to step and is not saved, and name it once."""

import ast
import fnmatch
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from steadyrun.base import console, launcher
from steadyrun.proof import code, liveness, trial
from steadyrun.proof.reach import Walk, is_model_like

_LOOKS = (0, 1, 2, 4, 16, 64, 256, 1024)  # turns; the later ones find what changes seldom
_SECONDS = 3.0  # for all the looks of a start
_SHOWN = 6

Roots = tuple[Mapping[str, Any], Set[str]]  # by name, and what is set before it is read


@dataclass(eq=False)
class Watch:
    """One loop's turns in this process, and how things stood when they were first seen."""

    turns: int = 0
    due: int = 0
    first: dict[str, tuple[str, str]] = field(default_factory=dict)


class Unsaved:
    """`saved` gives the things in a checkpoint. `excused` are the user's patterns of names."""

    def __init__(
        self, saved: Callable[[], Iterable[Any]], excused: Sequence[str], remedy: str
    ) -> None:
        self._saved, self._remedy = saved, remedy
        self._excused = [excused] if isinstance(excused, str) else excused
        self._seconds_left = 0.0 if "*" in self._excused or launcher.place().rank else _SECONDS
        self._orders = trial.orders()
        self._found: list[str] = []

    @property
    def is_checked(self) -> bool:
        """Under `steadyrun check`, what was found is followed at every turn."""
        return self._orders is not None

    def look(self, watch: Watch, step: int, roots: Callable[[], Roots]) -> None:
        """Call this when `watch.turns` is `watch.due`, which it sets anew."""
        turns = watch.turns
        followed = {*self._orders.names, *self._found} if self._orders else set()
        planned = self._seconds_left > 0 and turns in _LOOKS
        watch.due = turns + 1 if self._orders else next((n for n in _LOOKS if n > turns), -1)
        if not (planned or followed):
            return
        began = time.monotonic()
        try:
            named, passing = roots()
            prints = Walk(named, self._saved(), passing).prints
        except Exception as error:  # an object of the user's may do anything when it is looked at
            console.say(f"Could not look for unsaved state: {type(error).__name__}: {error}")
            self._seconds_left, self._orders = 0.0, None
            return
        self._seconds_left -= time.monotonic() - began if planned else 0
        if turns == 0:  # the first turn may fill caches inside objects
            prints = {path: entry for path, entry in prints.items() if path.isidentifier()}
        changed = (
            new[0] for path, new in prints.items() if watch.first.setdefault(path, new) != new
        )
        self._tell([name for name in dict.fromkeys(changed) if self._is_news(name)], step)
        for path, (name, value) in prints.items():
            if name in followed:
                trial.note("value", step, name=name, path=path, value=value)

    def _is_news(self, name: str) -> bool:
        for known in (*self._found, *self._excused):
            inside = name.startswith((f"{known}.", f"{known}["))
            if inside or name == known or fnmatch.fnmatchcase(name, known):
                return False
        return True

    def _tell(self, names: list[str], step: int) -> None:
        if not names:
            return
        self._found += names
        trial.note("unsaved", step, names=names)
        listed = console.listed(names, _SHOWN)
        console.warn(
            f"Changed by step {step} and not saved, so a resume would differ: {listed}. "
            f"{self._remedy} If it has no effect on training, give "
            f"about=About(unsaved={names[:_SHOWN]!r})."
        )


def roots_of_frame(frame: FrameType, iterable: object, saved: Iterable[Any]) -> Roots:
    """What the `for` statement that `frame` is at carries from one turn into the next."""
    scope = liveness.scope_of(frame.f_code)
    loop = liveness.loop_at(scope, frame.f_lineno) if scope else None
    if scope is None or loop is None:
        return {}, set()
    values, ids = {**frame.f_globals, **frame.f_locals}, set(map(id, saved))
    mentioned = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name)} & values.keys()
    kept = {name for name in mentioned if id(values[name]) in ids or is_model_like(values[name])}

    @functools.cache
    def through(name: str, known: frozenset[str] = frozenset()) -> set[str]:
        function = getattr(values.get(name), "__wrapped__", None) or values.get(name)
        if name in known or not isinstance(function, FunctionType) or not code.is_users(function):
            return set()
        outer = code.outer_values(function)
        needed = code.needs(function.__code__) or outer.keys()
        shared = {k for k in needed if k in outer and k in values and outer[k] is values[k]}
        return shared.union(*(through(inner, known | {name}) for inner in shared))

    live = liveness.Flow(scope, kept, through).into_turn.get(loop, frozenset())
    assigned = liveness.assigned_in(loop)
    # What the loop neither mentions nor reaches through a function, it cannot change.
    touched = mentioned.union(*map(through, mentioned))
    roots: dict[str, Any] = {
        name: values[name] for name in sorted(live & touched | kept - assigned)
    }
    # A resume would compute these again with a later model. An iterator always counts as changed.
    models = {k for k, v in values.items() if isinstance(v, nn.Module) and id(v) in ids}
    trained = {k for k in models if any(p.requires_grad for p in values[k].parameters())}
    needed = (live & touched) | {n.id for n in ast.walk(loop.iter) if isinstance(n, ast.Name)}
    for name in liveness.computed_with(scope, loop, trained, through) & needed & values.keys():
        roots |= {} if id(values[name]) in ids else {name: iter([])}
    if isinstance(iterable, DataLoader):
        loader = next((f"{name}." for name in sorted(mentioned) if values[name] is iterable), "")
        roots |= data_root(f"{loader}dataset", iterable)
    return roots, assigned - live | liveness.preset_in(loop)


def data_root(name: str, data: object) -> dict[str, Any]:
    """A stream is read again from its beginning, so only an indexed dataset has to keep still."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    indexed = hasattr(dataset, "__getitem__") and not isinstance(
        dataset, IterableDataset | Iterator
    )
    return {name: dataset} if indexed else {}


def hook_roots(hooks: Mapping[str, Any]) -> dict[str, Any]:
    return {f"hooks[{name!r}]": _inside(hook) for name, hook in hooks.items()}


def _inside(hook: Any) -> Any:
    """The user's hook in our wrappers, or None if one of them says that it only reports."""
    while type(hook).__module__.startswith("steadyrun.") and "_hook" in vars(hook):
        hook = None if type(hook).__name__ == "_Reporting" else hook._hook
    return hook

"""Commands, and which of those in the journal still stand."""

import inspect
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from steadyrun.base import settings
from steadyrun.control.changes import untouched
from steadyrun.control.journal import Entry
from steadyrun.errors import BadInput

Origin = Literal["send", "flag", "hook", "signal", "timer", "guard"]


@dataclass(frozen=True)
class Command:
    name: str
    args: list[Any] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # the NAME=VALUE words
    at: int | None = None  # the step after which it takes effect, if it was scheduled
    origin: Origin = "send"
    id: str = ""

    def __str__(self) -> str:
        pairs = (f"{name}={value}" for name, value in self.values.items())
        return " ".join([self.name, *map(str, self.args), *pairs])

    @classmethod
    def of(cls, entry: Entry) -> "Command":
        names = ("name", "args", "values", "at", "origin", "id")
        return cls(**{name: entry[name] for name in names})

    @classmethod
    def from_words(cls, name: str, words: Iterable[Any], **rest: Any) -> "Command":
        """For `set`, each word is NAME=VALUE. Other commands' words are sorted out by `bind`."""
        if name != "set":
            return cls(name, list(words), **rest)
        values = dict(rest.pop("values", {}))
        for word in words:
            setting, equals, value = str(word).partition("=")
            if not equals:
                raise BadInput(f"Expected NAME=VALUE after set, such as lr=1e-4, not {word!r}.")
            values[setting] = value
        return cls(name, [], values, **rest)


@dataclass(frozen=True)
class Due:
    """A command, and the step after which it applies."""

    step: int
    command: Command
    received: int  # the step at which the run learned of it
    lasting: bool = True
    past_end: bool = False  # it came after the end of an epoch that was found at this step

    @property
    def place(self) -> tuple[int, bool]:
        return self.step, self.past_end


def pending_commands(entries: Iterable[Entry]) -> list[Due]:
    """The commands that belong to the surviving history or its future, in order of effect.

    That is: lasting changes that came from outside, the data that rollbacks passed over, and
    scheduled actions that have not happened. A hook's commands are left out: it sends them again.
    """
    kept: list[Due] = []
    for entry in entries:
        kind, step = entry["kind"], entry["step"]
        if kind == "command" and entry["origin"] != "hook":
            command = Command.of(entry)
            kept = overridden(kept, command, step)
            if entry["lasting"] or command.at is not None:
                received = step if command.at is None else entry["received"]
                past_end = entry.get("past_end", False)
                kept.append(Due(step, command, received, entry["lasting"], past_end))
        elif kind in ("done", "refused"):
            kept = [due for due in kept if due.command.id != entry["command"]]
        elif kind == "rollback":
            kept = [d for d in kept if d.command.origin != "guard" or d.step <= entry["to"]]
            passed = Command("pass-over", [], entry["past"], origin="guard", id=entry["id"])
            kept.append(Due(entry["to"], passed, step))
        elif kind == "replay":
            kept = [due for due in kept if due.lasting]
        elif kind == "rewind":
            kept = [due for due in _surviving(kept, entry) if due.command.id != entry["id"]]
    return sorted(kept, key=lambda due: due.place)


def overridden(agenda: list[Due], newer: Command, step: int) -> list[Due]:
    """After a crash, a newer value at an earlier step must not be undone by an older one."""
    if newer.name != "set" or newer.at is not None or newer.origin == "hook":
        return agenda
    here = step, False
    return [replace(d, command=without(d.command, newer)) if d.place > here else d for d in agenda]


def without(older: Command, newer: Command) -> Command:
    """`older` less the settings that `newer` gives, unless it was scheduled for its step."""
    if older.name != "set" or older.at is not None:
        return older
    return replace(older, values=untouched(older.values, newer.values))


def _surviving(kept: list[Due], rewind: Entry) -> Iterable[Due]:
    step, applied = rewind["to"], rewind["applied"]
    for due in kept:
        if due.command.id in applied or (due.command.at is not None and due.received <= step):
            yield due
        elif due.command.origin == "flag" and rewind["flags_stand"]:
            yield replace(due, step=step, past_end=False) if step < due.step else due


def check_signature(function: Callable[..., object]) -> None:
    """Refuse a function that `bind` could not serve, before a `send` finds that out."""
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise BadInput(f"A command cannot take {parameter}. Give each argument a plain name.")
        try:
            _type_of(function, parameter)
        except (NameError, AttributeError) as error:
            raise BadInput(
                f"Cannot read the type of a command's {parameter.name}: {error}. "
                "Import it outside TYPE_CHECKING."
            ) from None


def bind(function: Callable[..., object], command: Command, *, skip: int) -> dict[str, Any]:
    """Arguments from a command's words, for all but the first `skip` parameters of `function`."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    signature = inspect.Signature(parameters)
    args, values = [], dict(command.values)
    for word in command.args:
        name, equals, value = str(word).partition("=")
        if equals and name.replace("-", "_") in signature.parameters:
            values[name.replace("-", "_")] = value
        else:
            args.append(word)
    usage = " ".join([command.name, *(_usage(parameter) for parameter in parameters)])
    try:
        given = signature.bind(*args, **values).arguments
    except TypeError as error:
        raise BadInput(f"Bad command: {error}. Usage: {usage}") from None
    for name, raw in given.items():
        try:
            given[name] = settings.convert(raw, _type_of(function, signature.parameters[name]))
        except ValueError as error:
            raise BadInput(f"Bad {name} {raw!r}: {error}. Usage: {usage}") from None
    return dict(given)


def _type_of(function: Callable[..., object], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return int | float | str
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    # One at a time: the annotation of `run` may name something imported only for type checkers.
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    return typing.get_type_hints(holder, scope)["value"]


def _usage(parameter: inspect.Parameter) -> str:
    word = parameter.name.upper()
    return word if parameter.default is parameter.empty else f"[{word}]"

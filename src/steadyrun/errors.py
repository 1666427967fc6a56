"""What steadyrun raises. Each message names the cause and the remedy."""

import difflib
import importlib
from collections import Counter
from collections.abc import Iterable
from types import ModuleType


class Error(Exception):
    """The work failed for a known reason. The command exits with status 1."""


class BadInput(Error, ValueError):
    """A setting, file or function from the user is wrong. The command exits with status 2."""


class Damaged(Error):
    """A file of a run is missing, or is not what was written."""


class Diverged(Error):
    """The loss stayed bad through every rollback."""


class Interrupted(SystemExit):
    """A signal or the time limit stopped the run, which is saved; `code` is 129, 130, 143 or 75.

    It is a `SystemExit` so that a script does not go on to use a half-trained model.
    """


def unknown(what: str, name: object, choices: Iterable[str]) -> BadInput:
    """The error for a name that is not among `choices`, with the nearest one."""
    valid = sorted(choices)
    near = nearest(str(name), valid)
    hint = f" Did you mean {near!r}?" if near else ""
    return BadInput(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(valid) or 'none'}.")


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` misspells by about a letter, or the only one that it abbreviates."""
    by_lower, name = {choice.lower(): choice for choice in choices}, name.lower()
    for choice in difflib.get_close_matches(name, by_lower, cutoff=0.7):
        typed, meant = Counter(name), Counter(choice)
        if (typed - meant).total() <= 1 and (meant - typed).total() <= 1:
            return by_lower[choice]
    longer = [choice for lower, choice in by_lower.items() if lower.startswith(name)]
    return longer[0] if len(longer) == 1 and len(name) > 2 else None


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BadInput(
            f"This needs {error.name or module}. In steadyrun's source folder, run: "
            f"pip install '.[{extra}]'"
        ) from None

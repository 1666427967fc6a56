"""Token files kept between runs, one folder for each key."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from steadyrun import console, files
from steadyrun.errors import Error
from steadyrun.recipes.lm.token_file import TokenFile, Unusable

_POLL_SECONDS = 0.1


def folder() -> Path:
    if chosen := os.environ.get("STEADYRUN_CACHE"):
        return Path(chosen).expanduser() / "tokens"
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "steadyrun" / "tokens"


def fetch(key: str, write: Callable[[Path], None]) -> TokenFile:
    """The verified file of `key`. If there is none, one process writes it and the others wait."""
    path = folder() / key / "corpus.tokens"
    with contextlib.suppress(Unusable):
        return TokenFile(path).verify()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers()
        with _waiting_for(_lock(path.parent)):
            with contextlib.suppress(Unusable):
                return TokenFile(path).verify()
            if path.exists():
                console.warn(f"The cached tokens in {path} are damaged; tokenising again.")
            _remove_partial_files(path.parent)
            write(path)
            return TokenFile(path)
    except OSError as error:
        raise Error(
            f"Cannot keep tokens in {folder()}: {error.strerror or error}. "
            "Set STEADYRUN_CACHE to a writable folder with room."
        ) from None


def _lock(entry: Path) -> FileLock:
    return FileLock(entry / "lock", blocking=False)


@contextlib.contextmanager
def _waiting_for(lock: FileLock) -> Iterator[None]:
    told = False
    while not lock.is_locked:
        try:
            lock.acquire()
        except Timeout:
            if not told:
                console.say("Waiting for another process that is tokenising the same data.")
            told = True
            files.pause(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _remove_leftovers() -> None:
    """What killed processes were writing. A live one holds its folder's lock."""
    for entry in {partial.parent for partial in folder().glob(f"*/{files.TEMPORARY}*")}:
        with contextlib.suppress(OSError), _lock(entry):
            _remove_partial_files(entry)


def _remove_partial_files(entry: Path) -> None:
    for partial in entry.glob(f"{files.TEMPORARY}*"):
        partial.unlink(missing_ok=True)

"""Data converted once and kept between runs, one folder for each key."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from steadyrun.base import console, files
from steadyrun.errors import BadInput, Error

T = TypeVar("T")

_POLL_SECONDS = 0.1


class Unusable(BadInput):
    """The file is missing, cut short, changed, or of another format."""


def folder(kind: str) -> Path:
    if chosen := os.environ.get("STEADYRUN_CACHE"):
        return Path(chosen).expanduser() / kind
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "steadyrun" / kind


def fetch(kind: str, key: str, read: Callable[[Path], T], write: Callable[[Path], None]) -> T:
    """`read` the file of `key`. If it is `Unusable`, one process writes it and the others wait."""
    path = folder(kind) / key / f"corpus.{kind}"
    with contextlib.suppress(Unusable):
        return read(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(folder(kind))
        with _waiting_for(_lock(path.parent)):
            with contextlib.suppress(Unusable):
                return read(path)
            if path.exists():
                console.warn(f"The cached {kind} in {path} are damaged; reading the data again.")
            _remove_partial_files(path.parent)
            write(path)
            return read(path)
    except OSError as error:
        raise Error(
            f"Cannot keep {kind} in {folder(kind)}: {error.strerror or error}. "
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
                console.say("Waiting for another process that is reading the same data.")
            told = True
            files.pause(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _remove_leftovers(entries: Path) -> None:
    """What killed processes were writing. A live one holds its folder's lock."""
    for entry in {partial.parent for partial in entries.glob(f"*/{files.TEMPORARY}*")}:
        with contextlib.suppress(OSError), _lock(entry):
            _remove_partial_files(entry)


def _remove_partial_files(entry: Path) -> None:
    for partial in entry.glob(f"{files.TEMPORARY}*"):
        partial.unlink(missing_ok=True)

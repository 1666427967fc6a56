"""Data converted once and kept between runs, one folder for each key, up to a size."""

import contextlib
import fcntl
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock, Timeout

from steadyrun.base import console, files
from steadyrun.errors import BadInput, Error

T = TypeVar("T")

_POLL_SECONDS = 0.1
_USUAL_GB = 20.0
_KEY = re.compile(r"[0-9a-f]{32}")
_MOST_HELD = 8

_held: deque[int] = deque()  # open files, whose shared locks say that they are in use


class Unusable(BadInput):
    """The file is missing, cut short, changed, or of another format."""


def folder(kind: str) -> Path:
    if chosen := os.environ.get("STEADYRUN_CACHE"):
        return Path(chosen).expanduser() / kind
    return platformdirs.user_cache_path("steadyrun") / kind


def fetch(kind: str, key: str, read: Callable[[Path], T], write: Callable[[Path], None]) -> T:
    """`read` the file of `key`. If it is `Unusable`, one process writes it and the others wait."""
    path, limit = folder(kind) / key / f"corpus.{kind}", _limit()
    with contextlib.suppress(Unusable):
        return _use(path, read)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(folder(kind))
        with _waiting_for(_lock(path.parent)):
            with contextlib.suppress(Unusable):
                return _use(path, read)
            if path.exists():
                console.warn(f"The cached {kind} in {path} are damaged; reading the data again.")
            _remove_partial_files(path.parent)
            _shrink(folder(kind).parent, limit)
            write(path)
            result = _use(path, read)
            _shrink(folder(kind).parent, limit)
            return result
    except OSError as error:
        raise Error(
            f"Cannot keep {kind} in {folder(kind)}: {error.strerror or error}. "
            "Set STEADYRUN_CACHE to a writable folder with room."
        ) from None


def _limit() -> float:
    given = os.environ.get("STEADYRUN_CACHE_GB") or _USUAL_GB
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise BadInput(f"Bad STEADYRUN_CACHE_GB {given!r}: expected a number of gigabytes, such as 20.")


def _use(path: Path, read: Callable[[Path], T]) -> T:
    """Mark the entry as recently used. The last few that a live process has read are kept."""
    result = read(path)
    with contextlib.suppress(OSError):  # a read-only cache still serves
        _held.append(os.open(path, os.O_RDONLY))
        if len(_held) > _MOST_HELD:
            os.close(_held.popleft())
        fcntl.flock(_held[-1], fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.utime(path.parent)
    return result


def _shrink(root: Path, limit: float) -> None:
    """Delete the entries used longest ago, but none that a process is writing or using."""
    entries = []
    for path in root.glob("*/*/corpus.*"):
        with contextlib.suppress(OSError):
            if _KEY.fullmatch(path.parent.name) and path.suffix == f".{path.parents[1].name}":
                entries.append((path.parent.stat().st_mtime, path.stat().st_size, path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= limit:
            return
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with _lock(path.parent):
                path.unlink()
                total -= size
                (path.parent / "lock").unlink()
            path.parent.rmdir()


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

"""One trainer per folder. The kernel frees the lock when its holder dies, however it dies.

`filelock` does not serve here: `status` must test the lock without taking it or writing, and
forked loader workers must not keep it alive.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from steadyrun import console, files
from steadyrun.errors import BadInput
from steadyrun.folder import Folder

_PROBES_PASS = 1.0  # seconds; `status` holds a shared lock for an instant
_held: set[int] = set()


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[None]:
    def create() -> int:
        folder.path.mkdir(parents=True, exist_ok=True)
        files.sync(folder.path.parent)
        return os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)

    if folder.path.is_dir() and not os.access(folder.path, os.W_OK):
        raise BadInput(f"Cannot train in {folder}: it is read-only. Copy it, and resume the copy.")
    fd = files.persist(create, f"create {folder}")
    _held.add(fd)
    try:
        deadline = time.monotonic() + _PROBES_PASS
        while (taken := _try(fd, fcntl.LOCK_EX)) is False and time.monotonic() < deadline:
            time.sleep(0.02)
        if taken is False:
            raise in_use(folder)
        if taken is None:
            console.warn(f"{folder} cannot be locked. Take care to start one trainer at a time.")
        yield
    finally:
        if fd in _held:
            _held.remove(fd)
            os.close(fd)


def is_held(folder: Folder) -> bool | None:
    """None where the file system has no locks."""
    try:
        with folder.lock.open("rb") as file:
            free = _try(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False
    return None if free is None else not free


def in_use(folder: Folder) -> BadInput:
    return BadInput(
        f"Another trainer is already running in {folder}. "
        f"Stop it with `steadyrun send {folder} stop`, or name another folder."
    )


def _try(fd: int, mode: int) -> bool | None:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _leave_to_parent() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_leave_to_parent)

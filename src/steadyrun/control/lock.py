"""One trainer per folder. The kernel frees the lock when its holder dies, however it dies.

`filelock` does not serve here: `status` must test the lock without taking it or writing, and
forked loader workers must not keep it alive.
"""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator

from steadyrun.base import console, files
from steadyrun.errors import BadInput
from steadyrun.store.folder import Folder

_PROBES_PASS = 1.0  # seconds; `status` holds a shared lock for an instant
_held: set[int] = set()


@contextlib.contextmanager
def hold(folder: Folder, is_ours: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Create and lock `folder`. Should it be deleted or replaced, writes there raise `Lost`.

    `is_ours` is asked when the lock's file is no longer the one that was locked, as after a drive
    is mounted again: does the folder still hold this trainer's work?
    """
    with contextlib.closing(_Lock(folder, is_ours)) as lock:
        if not files.retry_write(lock.create, f"create {folder}"):
            raise in_use(folder)
        with files.guarded(folder.path, lock.check):
            yield


class _Lock:
    def __init__(self, folder: Folder, is_ours: Callable[[], bool]) -> None:
        self._folder, self._is_ours = folder, is_ours
        self._fd = -1
        self._checking = threading.Lock()

    def create(self) -> bool:
        folder = self._folder
        try:
            missing = [path for path in folder.path.parents if not path.exists()]
            for path in (*reversed(missing), folder.path):
                files.make_folder(path)
            if os.access(folder.path, os.W_OK):
                return self._take()
        except PermissionError:
            pass
        raise BadInput(f"Cannot train in {folder}: it is read-only. Copy it, and resume the copy.")

    def check(self) -> None:
        folder = self._folder
        with self._checking:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(folder.lock.stat(), self._file):
                    return
            is_there = folder.lock.exists()  # asked first, as the drive may come back meanwhile
            if self._is_ours() and self._take():
                return
            if is_there or os.fstat(self._fd).st_nlink == 0:
                raise files.Lost(
                    f"{folder} was deleted or replaced while this trainer ran in it. "
                    "It stops here, and writes nothing more there."
                )
        raise FileNotFoundError(errno.ENOENT, "the run's folder is gone")  # its drive may come back

    def close(self) -> None:
        _release(self._fd)

    def _take(self) -> bool:
        _held.add(fd := os.open(self._folder.lock, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            deadline = time.monotonic() + _PROBES_PASS
            while (taken := _try(fd, fcntl.LOCK_EX)) is False and time.monotonic() < deadline:
                time.sleep(0.02)
            if taken is None:
                console.warn(f"{self._folder} cannot be locked. Start one trainer at a time.")
            if taken is not False:
                self._file = os.fstat(fd)
                self._fd, fd = fd, self._fd
            return taken is not False
        finally:
            _release(fd)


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


def _release(fd: int) -> None:
    if fd in _held:
        _held.remove(fd)
        with contextlib.suppress(OSError):  # its drive may be gone
            os.close(fd)


def _leave_to_parent() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_leave_to_parent)

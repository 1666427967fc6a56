"""A disk that can be watched, made to fail, and robbed of its power, at the level of `os`."""

import builtins
import contextlib
import errno
import io
import os
import re
import stat
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

WRITES = ("create", "write", "ftruncate", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir")
READS = ("open", "listdir", "scandir")

_RANDOM = re.compile(r"(?<=partial-)\w+|(?<=/\d{8}-)\w+|(?<=steadyrun\.)\d+|(?<=inbox/)[\w-]+")


class Operation(NamedTuple):
    name: str
    path: str  # relative, with "*" for what differs from run to run; of a rename, the target
    number: int  # how many of the same came before


@contextlib.contextmanager
def intercepted(root, around):
    """Pass each operation under `root` to `around(operation, call, args)`, on any thread.

    Syncing does nothing: what it means is simulated by `Recorder`.
    """
    paths, counts, inside = {}, Counter(), threading.local()

    def wrap(name, real):
        def wrapper(*args, **options):
            target = args[1 if name in ("replace", "rename") else 0] if args else "."
            path = paths.get(target, "") if isinstance(target, int) else os.fsdecode(target)
            if not f"{path}/".startswith(f"{root}/") or getattr(inside, "around", False):
                return real(*args, **options)
            creates = real is real_open and args[1] & os.O_CREAT
            key = "create" if creates else name, _RANDOM.sub("*", path[len(str(root)) + 1 :])
            operation = Operation(*key, counts[key])
            counts[key] += 1

            def call(*given):
                return None if name == "fsync" else real(*given, **options)

            inside.around = True
            try:
                result = around(operation, call, args)
            finally:
                inside.around = False
            if real is real_open:
                paths[result] = path
            return result

        return wrapper

    def close(fd):
        paths.pop(fd, None)
        real_close(fd)

    real_open, real_close = os.open, os.close
    wrappers = {name: wrap(name, getattr(os, name)) for name in (*WRITES[1:], *READS)}
    opener = wrap("open", io.open)
    with (
        mock.patch.multiple(os, **wrappers, close=close),
        mock.patch.object(io, "open", opener),
        mock.patch.object(builtins, "open", opener),
    ):
        yield


@contextlib.contextmanager
def failing(root, when, code=errno.ENOSPC):
    """Fail the operations for which `when(operation)` holds; a write gets half way first.

    Yields the list of those that failed.
    """
    failed = []

    def around(operation, call, args):
        if not when(operation):
            return call(*args)
        failed.append(operation)
        if operation.name == "write":
            call(args[0], args[1][: len(args[1]) // 2])
        raise OSError(code, os.strerror(code))

    with intercepted(root, around):
        yield failed


def before(root, action):
    """Call `action(operation)` before each operation, on the thread that makes it."""

    def around(operation, call, args):
        action(operation)
        return call(*args)

    return intercepted(root, around)


class Recorder:
    """Knows which contents and which names under `root` are synced, and so what a cut may leave."""

    def __init__(self, root):
        self._root = root
        self._pinned = {}  # inode -> a descriptor, which keeps its number from being used again
        self._synced = {}  # inode -> bytes, or for a folder {name: inode}
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def recording(self, observe):
        """Call `observe(operation)` before each change, while all other changes wait."""

        def around(operation, call, args):
            if operation.name not in WRITES:
                return call(*args)
            with self._turn:
                observe(operation)
                if operation.name == "fsync":
                    self._synced[inode] = self._now(inode := self._find(args[0]))
                if operation.name == "write" and args[1][-1:] == b"\n" and len(args[1]) > 20:
                    return call(args[0], args[1][:-20])  # a short write, to tear the line
                return call(*args)

        try:
            with intercepted(self._root, around):
                yield
            observe(None)
        finally:
            for fd in self._pinned.values():
                os.close(fd)

    def image(self, name, content):
        """The tree as ((path, bytes or None), ...).

        `name(synced, now)` picks the inode that a name leads to; `content` picks a file's bytes.
        """

        def walk(inode, prefix):
            now, synced = self._now(inode), self._synced.get(inode)
            if isinstance(now, bytes):
                yield prefix, content(synced or b"", now)
                return
            yield prefix, None
            for entry in sorted({*now, *(synced or {})}):
                if chosen := name((synced or {}).get(entry), now.get(entry)):
                    yield from walk(chosen, f"{prefix}/{entry}")

        return tuple(walk(self._pin(self._root), "."))

    def _find(self, fd):
        if (inode := os.fstat(fd).st_ino) not in self._pinned:
            self.image(lambda synced, now: now, lambda synced, now: now)
        return inode

    def _pin(self, name, folder=None):
        if (inode := os.stat(name, dir_fd=folder).st_ino) not in self._pinned:
            self._pinned[inode] = os.open(name, os.O_RDONLY, dir_fd=folder)
        return inode

    def _now(self, inode):
        status = os.fstat(fd := self._pinned[inode])
        if stat.S_ISDIR(status.st_mode):
            return {name: self._pin(name, fd) for name in os.listdir(fd)}  # noqa: PTH208
        return os.pread(fd, status.st_size, 0)


def restore(image, root):
    for name, content in image:
        (root / name).mkdir() if content is None else (root / name).write_bytes(content)


def contents(folder):
    """Every file's bytes, to show that nothing has changed."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def flip(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 0x10
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGE = {"flip": flip, "truncate": truncate, "delete": Path.unlink}

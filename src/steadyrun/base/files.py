"""Writes that survive a crash or a power cut, and JSON that shows when it was damaged."""

import contextlib
import errno
import fcntl
import json
import math
import mmap
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import xxhash

from steadyrun.base import console, heartbeat
from steadyrun.errors import BadInput, Damaged

T = TypeVar("T")
Chunk = bytes | memoryview

TEMPORARY = ".partial-"
_LEFTOVER = re.compile(re.escape(TEMPORARY) + r"[0-9a-f]{9,}(-rank\d+)?")
_BLOCK = 1 << 22
_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none
_LONGEST_WAIT = 2.0
_LAST_CHANCE_SECONDS = 10.0  # for a failing write after a signal; schedulers kill after about 30
_READ_WAITS = (0.02, 0.1, 0.5, 2.0)

_guards: dict[str, Callable[[], None]] = {}  # by the folder that they guard
_deadlines: list[Callable[[], bool]] = []  # each tells whether failing writes have had their time
os.register_at_fork(after_in_child=_guards.clear)
os.register_at_fork(after_in_child=_deadlines.clear)


class Unreadable(Damaged):
    """The disk will not give a file. It may well be whole, so it must not be set aside."""


class Lost(Damaged, OSError):
    """A failed write that is not tried again: its folder is gone for good, or time is up."""


@contextlib.contextmanager
def guarded(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each write under `folder`, from whatever thread or hook it comes."""
    _guards[prefix := f"{folder}{os.sep}"] = check
    try:
        yield
    finally:
        _guards.pop(prefix, None)


@contextlib.contextmanager
def impatient(stopping: Callable[[], object]) -> Iterator[None]:
    """Inside, once `stopping()` is true, failing writes are retried only a little longer."""
    deadline = math.inf

    def has_passed() -> bool:
        nonlocal deadline
        if stopping():
            deadline = min(deadline, time.monotonic() + _LAST_CHANCE_SECONDS)
        return time.monotonic() >= deadline

    _deadlines.append(has_passed)
    try:
        yield
    finally:
        _deadlines[:] = [other for other in _deadlines if other is not has_passed]


def write(
    path: Path, content: bytes | Iterable[Chunk], *, durable: bool = True, direct: bool = False
) -> None:
    """Replace `path` in one step: a reader sees the old file or the new one, never a part."""
    _check_guards(path)
    partial = path.with_name(TEMPORARY + secrets.token_hex(6))
    try:
        create(partial, content, durable=durable, direct=direct)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if durable:
        sync(path.parent)


def create(
    path: Path, content: bytes | Iterable[Chunk], *, durable: bool = True, direct: bool = False
) -> None:
    """Write a new file under the name that it is given. A failure may leave a part of it.

    With `direct`, its whole blocks go past the page cache, which costs far more processor time to
    fill than the bytes do to copy. That suits a large file that nobody is about to read.
    """
    with _descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
        for block in [content] if isinstance(content, bytes) else _in_blocks(content):
            written = _write_direct(fd, block) if direct and len(block) == _BLOCK else 0
            _write_all(fd, block[written:])
        if durable:
            os.fsync(fd)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that adds to the file as it is now, even if its name goes to another."""
    with _descriptor(path, os.O_WRONLY | os.O_APPEND) as fd:
        yield lambda content: _write_all(fd, content)
        os.fsync(fd)


def write_at(path: Path, offset: int, content: bytes) -> int:
    """Make `content` the end of `path` from `offset` on. Unlike appending, it is safe to retry.

    Returns the new size, which is smaller than expected if somebody has cut the file short.
    """
    _check_guards(path)
    with _descriptor(path, os.O_WRONLY | os.O_CREAT) as fd:
        if (size := os.lseek(fd, 0, os.SEEK_END)) > offset:
            os.ftruncate(fd, offset)
            size = os.lseek(fd, offset, os.SEEK_SET)
        _write_all(fd, content)
    return size + len(content)


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's names, on the disk."""
    try:
        with _descriptor(path, os.O_RDONLY) as fd:
            os.fsync(fd)
    except OSError as error:
        # Some mounted drives cannot sync a folder, and the one above a run may be closed to us.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES) or not path.is_dir():
            raise


def make_folder(path: Path) -> None:
    """Create `path` inside its parent. A missing parent is an error: its drive may be gone."""
    _check_guards(path)
    path.mkdir(exist_ok=True)
    sync(path.parent)


def leftovers(folder: Path) -> list[Path]:
    """What `write` and `new_folder` have begun in `folder`, and not finished."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return [path for path in paths if is_leftover(path.name)]


def is_leftover(name: str) -> bool:
    return _LEFTOVER.fullmatch(name) is not None


def expanded(name: str | os.PathLike[str]) -> Path:
    """`~` means home, unless a file has that very name, as Office's `~$book.txt` does."""
    return Path(name if os.path.lexists(name) else os.path.expanduser(name))  # noqa: PTH111


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or {*path.iterdir()} - {*leftovers(path)}):
        raise BadInput(f"{path} already holds something. Name a new or empty folder.")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` only if all goes well."""
    check_unused(path)
    path = path.resolve()
    # A mount point cannot be replaced, and a shell would be left in a folder that is gone.
    inside = path.is_mount() or path == Path.cwd()
    prefix = TEMPORARY + checksum(os.fsencode(path.name))[:8]
    partial = (path if inside else path.parent) / (prefix + secrets.token_hex(6))
    try:
        for killed in partial.parent.glob(f"{prefix}*"):  # earlier tries at this very folder
            # Renamed first: if its writer is still alive, it must not publish half a folder.
            shutil.rmtree(killed.rename(partial))
        partial.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"Cannot create {path}: {error.strerror}. Name another folder.") from None
    try:
        yield partial
        for weights in partial.rglob("*.safetensors"):  # its writer ignores the umask
            weights.chmod(partial.stat().st_mode & 0o666)
        for inner in (*partial.rglob("*"), partial):
            sync(inner)
        for whole in list(partial.iterdir()) if inside else [partial]:
            whole.replace(path / whole.name if inside else path)
        sync(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def retry_write(
    action: Callable[[], T], what: str, give_up: Callable[[], bool] = lambda: False
) -> T:
    """Call `action` until the disk takes it. `what` completes "Cannot ..."."""
    wait, failed = 0.02, False
    while True:
        try:
            result = action()
        except OSError as error:
            if isinstance(error, Lost) or give_up():
                raise
            if any(has_passed() for has_passed in _deadlines):
                raise Lost(
                    f"Cannot {what}: {error.strerror or error}. A signal has asked the trainer to "
                    "stop, so it ends here. The next start goes on from the last checkpoint."
                ) from None
            if not failed:
                console.warn(
                    f"Cannot {what}: {error.strerror or error}. "
                    "It is kept in memory; retrying until the disk is back.",
                    any_rank=True,
                )
            failed = True
            pause(wait)
            wait = min(wait * 2, _LONGEST_WAIT)
        else:
            if failed:
                console.say(f"The disk is back: managed to {what}.", any_rank=True)
            return result


def retry_read(read: Callable[[Path], T], path: Path) -> T:
    """`read(path)`, tried for a few seconds. Raises `FileNotFoundError` or `Unreadable`."""
    waits = iter(_READ_WAITS)
    while True:
        try:
            return read(path)
        except FileNotFoundError:
            raise
        except OSError as error:
            lasting = isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError)
            if lasting or (wait := next(waits, None)) is None:
                raise Unreadable(f"{path} cannot be read: {error.strerror or error}") from None
            pause(wait)


def pause(seconds: float) -> None:
    """Sleep on purpose, so that a supervisor does not take it for a hang."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        heartbeat.pulse()
        time.sleep(min(left, 0.1))


def checksum(content: Chunk) -> str:
    return _digest([content])


def file_checksum(path: Path) -> str:
    return _digest(blocks(path))


def blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from blocks_of(file)


def blocks_of(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(_BLOCK):
        heartbeat.pulse()
        yield block


def seal(record: dict[str, Any]) -> bytes:
    """One line of JSON whose last member is a checksum of the bytes before it."""
    body = json.dumps(record, allow_nan=False).encode()[:-1]
    return body + _closing(body) + b"\n"


def unseal(line: bytes) -> dict[str, Any]:
    """The record in a sealed line. Raises `ValueError` if any byte of it has changed."""
    line = line.removesuffix(b"\n")
    body = line[: -len(_closing(b""))]
    if body + _closing(body) != line:
        raise ValueError("its checksum does not match")
    record: dict[str, Any] = json.loads(body + b"}")
    return record


def _digest(chunks: Iterable[Chunk]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)  # which lets other threads run
    return digest.hexdigest()


def _check_guards(path: Path) -> None:
    for prefix, check in list(_guards.items()):
        if f"{path}{os.sep}".startswith(prefix):
            check()


def _closing(body: bytes) -> bytes:
    return f', "checksum": "{xxhash.xxh3_64_hexdigest(body)}"}}'.encode()


@contextlib.contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _in_blocks(chunks: Iterable[Chunk]) -> Iterator[memoryview]:
    """The same bytes in one reused buffer. On a mounted drive each write is a round trip."""
    # A direct write needs memory that begins at a page, and that a fork does not copy.
    block, filled = memoryview(mmap.mmap(-1, _BLOCK)), 0
    for chunk in chunks:
        rest = memoryview(chunk).cast("B")
        while rest:
            size = min(len(rest), _BLOCK - filled)
            block[filled : filled + size] = rest[:size]
            rest, filled = rest[size:], (filled + size) % _BLOCK
            if not filled:
                yield block
    yield block[:filled]


def _write_direct(fd: int, block: Chunk) -> int:
    """Returns how much was written: nothing on a file system that takes no direct writes."""
    heartbeat.pulse()
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, _DIRECT)
        return os.write(fd, block)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)


def _write_all(fd: int, chunk: Chunk) -> None:
    view = memoryview(chunk)
    while view:
        view = view[os.write(fd, view[: 1 << 26]) :]
        heartbeat.pulse()

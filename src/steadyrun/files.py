"""Writes that survive a crash or a power cut, and JSON that shows when it was damaged."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from steadyrun import console, lifeline
from steadyrun.errors import BadInput

T = TypeVar("T")
Chunk = bytes | memoryview

TEMPORARY = ".partial-"
_BLOCK = 1 << 22
_LONGEST_WAIT = 2.0


def write(path: Path, content: bytes | Iterable[Chunk], *, durable: bool = True) -> None:
    """Replace `path` in one step: a reader sees the old file or the new one, never a part."""
    partial = path.with_name(TEMPORARY + secrets.token_hex(6))
    try:
        with _descriptor(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            for chunk in [content] if isinstance(content, bytes) else content:
                _write_all(fd, chunk)
            if durable:
                os.fsync(fd)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if durable:
        sync(path.parent)


def write_at(path: Path, offset: int, content: bytes) -> None:
    """Make `content` the end of `path` from `offset` on. Unlike appending, it is safe to retry."""
    with _descriptor(path, os.O_WRONLY | os.O_CREAT) as fd:
        if os.lseek(fd, 0, os.SEEK_END) > offset:
            os.ftruncate(fd, offset)
            os.lseek(fd, offset, os.SEEK_SET)
        _write_all(fd, content)


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's names, on the disk."""
    with _descriptor(path, os.O_RDONLY) as fd:
        try:
            os.fsync(fd)
        except OSError as error:
            # Some mounted drives cannot sync a folder, and do not need to.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


def make_folder(path: Path) -> None:
    """Create `path` inside its parent. A missing parent is an error: its drive may be gone."""
    path.mkdir(exist_ok=True)
    sync(path.parent)


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BadInput(f"{path} already holds something. Name a new or empty folder.")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` only if all goes well."""
    check_unused(path)
    path = path.resolve()
    partial = path.with_name(TEMPORARY + secrets.token_hex(6))
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"Cannot create {path}: {error.strerror}. Name another folder.") from None
    try:
        yield partial
        for inner in (*partial.rglob("*"), partial):
            sync(inner)
        partial.replace(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def persist(action: Callable[[], T], what: str, give_up: Callable[[], bool] = bool) -> T:
    """Call `action` until the disk takes it. `what` completes "Cannot ..."."""
    wait, failed = 0.02, False
    while True:
        try:
            result = action()
        except OSError as error:
            if give_up():
                raise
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


def pause(seconds: float) -> None:
    """Sleep on purpose, so that a supervisor does not take it for a hang."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        lifeline.pulse()
        time.sleep(min(left, 0.1))


def checksum(content: Chunk) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks(path):
        digest.update(block)
    return digest.hexdigest()


def blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            lifeline.pulse()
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


def _closing(body: bytes) -> bytes:
    return f', "checksum": "{xxhash.xxh3_64_hexdigest(body)}"}}'.encode()


@contextlib.contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _write_all(fd: int, chunk: Chunk) -> None:
    view = memoryview(chunk)
    while view:
        view = view[os.write(fd, view[: 1 << 26]) :]
        lifeline.pulse()

"""Where a mirror lies: a bucket, a mounted drive, or any other file system that fsspec knows.

Names are relative to the mirror. The methods raise whatever the file system's client does.
"""

import contextlib
import errno
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun.base import files
from steadyrun.errors import BadInput, require
from steadyrun.hooks.mirror.address import Address

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created")
_TRIES = 10
_GOOGLE_DRIVE = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}


class Stamp(NamedTuple):
    """Changes whenever a file does. It only saves reading a file again, and orders nothing."""

    size: int
    version: str


NO_FILE = Stamp(-1, "")  # of a folder


def connect(address: Address) -> "Store":
    fsspec = require("fsspec", "mirror")
    if address.is_s3:
        require("s3fs", "s3")
    try:
        options = {"skip_instance_cache": True, **address.options}
        fs, root = fsspec.core.url_to_fs(address.url, **options)
    except Exception as error:  # each file system has errors of its own
        raise BadInput(f"Cannot use the mirror {address.name}: {address.explain(error)}") from None
    kind = Drive if "file" in fs.protocol else Bucket if fs.async_impl else Store
    return kind(fs, root.rstrip("/"), address.name)


class Store:
    least_kept = 1  # checkpoints besides that of step 0, whatever --keep says

    def __init__(self, fs: Any, root: str, name: str) -> None:
        self._fs, self.root, self.name = fs, root, name

    def check_present(self) -> None:
        """Raise unless what holds the mirror is there: a drive that is gone looks empty."""
        self._fs.info(posixpath.dirname(self.root))

    def list(self, folder: str) -> dict[str, Stamp]:
        """Not `find`, to which a drive that cannot be read looks empty."""
        self._fs.invalidate_cache()
        try:
            found = self._fs.ls(path := self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        inner = (info for info in found if info["name"].rstrip("/") != path)
        return {posixpath.join(folder, _base(info)): _stamp(info) for info in inner}

    def stamp(self, name: str) -> Stamp:
        self._fs.invalidate_cache()
        return _stamp(self._fs.info(self._path(name)))

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self._path(name)))

    def blocks(self, name: str) -> Iterator[bytes]:
        with self._fs.open(self._path(name), "rb") as file:
            yield from files.blocks_of(file)

    def make_folder(self, name: str) -> None:
        self.check_present()  # or a drive that is gone would be "created"
        self._fs.makedirs(self._path(name), exist_ok=True)

    def create(self, name: str, chunks: Iterable[bytes]) -> None:
        file = self._fs.open(self._path(name), "wb", autocommit=False)
        try:
            with file:
                for chunk in chunks:
                    file.write(chunk)
        except BaseException:
            file.discard()
            raise
        file.commit()

    def move(self, source: str, target: str) -> None:
        self._fs.mv(self._path(source), self._path(target))

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def delete_folder(self, name: str) -> None:
        """Its owner may still be at work in it."""
        for tries_left in reversed(range(_TRIES)):
            for inner in self.list(name):
                self.delete(inner)
            try:
                with contextlib.suppress(FileNotFoundError):
                    self._remove_empty(name)
                return
            except OSError as error:
                if error.errno != errno.ENOTEMPTY or not tries_left:
                    raise

    def _remove_empty(self, name: str) -> None:
        self._fs.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")


class Bucket(Store):
    """It has no folders, and an object appears whole or not at all."""

    def check_present(self) -> None:
        with contextlib.suppress(PermissionError):  # credentials may cover just our prefix
            self._fs.info(self.root.partition("/")[0])

    def make_folder(self, name: str) -> None:
        pass

    def move(self, source: str, target: str) -> None:
        self._fs.cp_file(self._path(source), self._path(target))  # `mv` takes names for patterns
        self.delete(source)

    def _remove_empty(self, name: str) -> None:
        pass


class Drive(Store):
    """A folder of this machine. It renames in one step, and its writes are synced."""

    def __init__(self, fs: Any, root: str, name: str) -> None:
        super().__init__(fs, root, name)
        self.path = Path(root)
        # Google Drive uploads a file long after it has called it synced, but deletes at once.
        self.least_kept = 2 if _GOOGLE_DRIVE.intersection(self.path.parts) else 1

    def make_folder(self, name: str) -> None:
        for folder in (*reversed(Path(name).parents), Path(name)):
            if not (self.path / folder).is_dir():
                files.make_folder(self.path / folder)

    def create(self, name: str, chunks: Iterable[bytes]) -> None:
        files.create(self.path / name, chunks)

    def append(self, name: str, content: bytes, check: Callable[[], None]) -> None:
        """`check` is called once the file is open."""
        with files.appending(self.path / name) as write:
            check()
            write(content)

    def move(self, source: str, target: str) -> None:
        (self.path / source).replace(self.path / target)
        for folder in dict.fromkeys((self.path / name).parent for name in (target, source)):
            files.sync(folder)

    def delete(self, name: str) -> None:
        """Emptied first, because a cloud drive's trash counts against its quota."""
        path = self.path / name
        with contextlib.suppress(OSError):
            if not path.is_symlink() and path.stat().st_nlink == 1:  # else a backup shares it
                os.truncate(path, 0)
        path.unlink(missing_ok=True)


def _base(info: dict[str, Any]) -> str:
    return posixpath.basename(str(info["name"]).rstrip("/"))


def _stamp(info: dict[str, Any]) -> Stamp:
    version = " ".join(str(info[field]) for field in _VERSION_FIELDS if field in info)
    return NO_FILE if info["type"] == "directory" else Stamp(info["size"] or 0, version)

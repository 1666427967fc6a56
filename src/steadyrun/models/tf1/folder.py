"""The files of a checkpoint, mapped into memory from a folder or from inside a tar archive.

Nothing is extracted, so the names and links in an archive never reach the file system.
"""

import gzip
import mmap
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

ARCHIVES = (".tar", ".tar.gz", ".tgz")

_LARGEST_SMALL_FILE = 16 << 20  # OpenAI's vocabulary is 1 MB, and the index of 1558M 20 kB
_MOST_MEMBERS = 100_000
_MOST_INFLATION = 100  # weights hardly compress


@dataclass(frozen=True)
class Folder:
    label: str
    names: Collection[str]
    view: Callable[[str], memoryview]

    def read(self, name: str) -> bytes:
        """The whole of a file that holds no weights."""
        data = self.view(name)
        if len(data) > _LARGEST_SMALL_FILE:
            raise ValueError(f"{name} is far too large to be what its name says")
        return bytes(data)


def on_disk(path: Path) -> Folder:
    def view(name: str) -> memoryview:
        if not (path / name).stat().st_size:
            return memoryview(b"")
        with (path / name).open("rb") as file:
            return memoryview(_map(file))

    return Folder(str(path), {file.name for file in path.iterdir() if file.is_file()}, view)


def in_archive(path: Path) -> list[Folder]:
    """Every folder of an archive that holds plain files. Damage raises `ValueError`."""
    try:
        archive = _uncompressed(path)
        members = _members(archive)
    except (tarfile.TarError, EOFError, zlib.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a whole tar archive ({error})") from None
    folders: dict[PurePosixPath, dict[str, memoryview]] = {}
    for member in members:
        name, start = PurePosixPath(member.name), member.offset_data
        files = folders.setdefault(name.parent, {})
        files[name.name] = memoryview(archive)[start : start + member.size]
    return [
        Folder(f"{path}:{inside}", files.keys(), files.__getitem__)
        for inside, files in folders.items()
    ]


def _members(archive: mmap.mmap) -> list[tarfile.TarInfo]:
    # A map, unlike a file, allocates only what is there when a header asks for terabytes.
    members = []
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        for count, member in enumerate(tar):
            if count >= _MOST_MEMBERS or member.size < 0:
                raise tarfile.ReadError("its members have no end")
            if member.isfile() and not member.issparse():
                if member.offset_data + member.size > len(archive):
                    raise tarfile.ReadError(f"{member.name} is cut short")
                members.append(member)
    return members


def _uncompressed(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return _map(file)
    limit = _MOST_INFLATION * path.stat().st_size + _LARGEST_SMALL_FILE
    with gzip.open(path) as packed, tempfile.TemporaryFile() as unpacked:
        while piece := packed.read(1 << 20):
            unpacked.write(piece)
            if unpacked.tell() > limit:
                raise tarfile.ReadError("it unpacks to far more than weights would")
        unpacked.flush()
        return _map(unpacked)


def _map(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

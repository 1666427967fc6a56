"""The bytes of a file, through gzip."""

import contextlib
import gzip
import os
import stat
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

from steadyrun.errors import BadInput

AnyPath = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def open_bytes(path: AnyPath, *, unpack: bool = True) -> Iterator[BufferedIOBase]:
    """Open a file. Gzip is told by content, as browsers unpack downloads and keep their names."""
    try:
        mode = Path(path).stat().st_mode
        if stat.S_ISDIR(mode):
            raise BadInput(f"{path} is a folder. Name a file in it.")
        if not stat.S_ISREG(mode):
            raise BadInput(
                f"{path} is a pipe or a device, and data must be read more than once. "
                "Save it to a file first."
            )
        with Path(path).open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if unpack and file.peek(2)[:2] == _GZIP else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror or error}.") from None


def read_blocks(path: AnyPath, size: int, *, unpack: bool = True) -> Iterator[bytes]:
    with open_bytes(path, unpack=unpack) as file:
        while block := file.read(size):
            yield block


def read_head(path: AnyPath) -> bytes:
    """Enough of the start to tell text from other things."""
    with open_bytes(path) as file:
        return file.read(8192)

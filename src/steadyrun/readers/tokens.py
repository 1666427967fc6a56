"""Token ids in `.npz` files. `np.load` would allocate whatever size a header claims."""

import contextlib
import functools
import io
import math
import tokenize
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.parts import Document, Part, Streamed
from steadyrun.readers.raw import open_bytes

_LONGEST_HEADER = 4096
# What zipfile and NumPy's parser of headers raise at damage.
_DAMAGE = (
    *(zipfile.BadZipFile, tokenize.TokenError),
    *(ValueError, RuntimeError, SyntaxError, TypeError, OverflowError),
)


def read_arrays(path: Path) -> Iterator[Document]:
    """Each array that is not empty, in the order of the file."""
    with _opened(path) as archive:
        for member in archive.infolist():
            where = f"{path}:{member.filename.removesuffix('.npy')}"
            if member.file_size > limits.PIECE:
                yield Document(where, Streamed(functools.partial(_reopen, path, member, where)))
            elif parts := tuple(_read(archive, member, where)):
                yield Document(where, parts)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with open_bytes(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except BadInput:
            raise
        except _DAMAGE as error:
            raise BadInput(
                f"{path} is not a whole .npz file ({error!s:.200}). Copy it again."
            ) from None


def _reopen(path: Path, member: zipfile.ZipInfo, where: str) -> Iterator[Part]:
    with _opened(path) as archive:
        yield from _read(archive, member, where)


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, where: str) -> Iterator[Part]:
    # zipfile unpacks the other methods without bound, and NumPy does not write them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("its compression is not NumPy's")
    with archive.open(member) as file:
        head = io.BytesIO(file.read(_LONGEST_HEADER))
        shape, dtype = _header(head)
        count = math.prod(shape)
        if count == 0:
            return
        if dtype.kind not in "iu" or count != max(shape, default=0):
            raise BadInput(
                f"{where}: expected a row of token ids, but found {dtype} of shape {shape}. "
                "Save each document as its own array of integers: np.savez(file, *documents)."
            )
        if head.tell() + count * dtype.itemsize != member.file_size:
            raise ValueError("an array is not the size that its header gives")
        file.seek(head.tell())
        while block := file.read(limits.PIECE):
            ids = np.frombuffer(block, dtype).astype(np.int64)
            if ids.min() < 0:
                raise BadInput(f"{where}: {ids.min()} is not a token id. Remove any padding.")
            yield Part(ids)


def _header(head: io.BytesIO) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(head)[0] == 1 else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # about files from Python 2
        shape, _, dtype = read(head)
    return shape, dtype

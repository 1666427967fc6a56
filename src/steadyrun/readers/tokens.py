"""Token ids in `.npz` files, one array at a time."""

import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from steadyrun.base.decoding import open_bytes
from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.parts import Document, Part

# What zipfile and NumPy's parser of headers raise at damage.
_DAMAGE = (zipfile.BadZipFile, tokenize.TokenError, RuntimeError, SyntaxError, OverflowError)


def read_arrays(path: Path) -> Iterator[Document]:
    """Each array that is not empty, in the order of the file."""
    for name, array in _arrays(path):
        where, ids = f"{path}:{name}", array.reshape(-1)
        if not ids.size:
            continue
        if array.dtype.kind not in "iu" or ids.size != max(array.shape, default=0):
            raise BadInput(
                f"{where}: expected a row of token ids, but found {array.dtype} of shape "
                f"{array.shape}. Save each document as its own array: np.savez(file, *documents)."
            )
        if ids.min() < 0:
            raise BadInput(f"{where}: {ids.min()} is not a token id. Remove any padding.")
        yield Document(
            where, [Part(ids[at : at + limits.PIECE]) for at in range(0, ids.size, limits.PIECE)]
        )


def _arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with open_bytes(path) as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                members = zipfile.ZipFile(file).infolist()
                if sum(each.file_size for each in members) <= limits.unpacked(path):
                    yield from ((name, np.asarray(archive[name])) for name in archive.files)
                    return
        except MemoryError:
            pass
        except (*_DAMAGE, ValueError, TypeError) as error:
            raise BadInput(
                f"{path} is not a whole .npz file of integers ({error!s:.200}). Save it again."
            ) from None
    raise limits.too_packed(path)

"""Token ids in `.npz` files, one array at a time."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.formats import open_binary


def read_arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The place and the ids of each array that is not empty, in the order of the file."""
    with open_binary(path, ".npz file of integers") as file:
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        limits.check_unpacked(path, size, ratio=200)
        for name, array in np.lib.npyio.NpzFile(file, allow_pickle=False).items():
            if not array.size:
                continue
            if array.dtype.kind not in "iu" or array.size not in array.shape:
                raise BadInput(
                    f"{path}:{name}: expected a row of token ids, but found {array.dtype} of shape "
                    f"{array.shape}. Give each document its own array: np.savez(file, *documents)."
                )
            if (least := array.min()) < 0:
                raise BadInput(f"{path}:{name}: {least} is not a token id. Remove any padding.")
            yield f"{path}:{name}", array.reshape(-1)

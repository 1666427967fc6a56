"""`model-N.hdf5`: one dataset per variable, named like `model/h0/attn/c_attn/w:0`."""

import io
from collections.abc import Callable
from typing import Any

import torch

from steadyrun.errors import require

_MOST_INFLATION = 10  # a dataset can declare any size, but weights hardly compress


def read_hdf5(data: memoryview, wanted: Callable[[str], object]) -> dict[str, torch.Tensor]:
    """The wanted variables. Damage, and data kept in other files, raise `ValueError`."""
    h5py = require("h5py", "tf1")
    tensors: dict[str, torch.Tensor] = {}
    allowed = _MOST_INFLATION * len(data)

    def take(path: str | bytes, dataset: Any) -> None:
        nonlocal allowed
        name = str(path).removesuffix(":0")
        if not (wanted(name) and isinstance(dataset, h5py.Dataset)):
            return
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"{name} is stored in another file")
        if dataset.dtype.kind != "f" or not dataset.shape:
            raise ValueError(f"{name} is not a tensor of floating-point numbers")
        allowed -= dataset.nbytes
        if allowed < 0 or not dataset.id.get_storage_size():
            raise ValueError(f"the file does not hold the values of {name}")
        tensors[name] = torch.from_numpy(dataset[()].astype("float32", copy=False))

    try:
        with h5py.File(_Stream(data), "r") as file:
            file.visititems(take)  # which follows neither soft nor external links
    except (OSError, KeyError, RuntimeError, TypeError, OverflowError) as error:
        raise ValueError(f"it is not a whole HDF5 file ({error})") from None
    return tensors


class _Stream(io.RawIOBase):
    """A view as a file; `io.BytesIO` would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._data[self._position : self._position + len(buffer)]
        memoryview(buffer).cast("B")[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

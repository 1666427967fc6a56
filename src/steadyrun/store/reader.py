"""Read tensors out of a checkpoint, whatever the number of ranks that wrote it."""

from collections.abc import Iterable
from typing import Any

import torch
from safetensors import safe_open

from steadyrun.errors import Damaged
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import Manifest, Piece, Stored, check_file
from steadyrun.store.tensor_file import DTYPES, as_rows

ROWS = ":rows"  # a patch holds the new rows under its key, and their numbers with this added


class Reader:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.manifest = manifest
        self._path = folder.checkpoints
        self._open: dict[str, Any] = {}

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Check the named files, or all. Raises `Damaged` for the first that is not whole."""
        for name in self.manifest.files if names is None else names:
            check_file(self._path / name, self.manifest.files[name])

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        """A tensor, or some of its rows. It may be a view of a file: clone it to change it."""
        stored = self.manifest.tensors[name]
        rows = range(stored.rows) if rows is None else rows
        if not stored.shape:
            return self.piece(stored, stored.pieces[0])
        parts, reached = [], rows.start
        for piece in stored.pieces:
            if piece.start <= reached < min(piece.stop, rows.stop):
                stop = min(piece.stop, rows.stop)
                parts.append(self.piece(stored, piece)[reached - piece.start : stop - piece.start])
                reached = stop
        if rows and reached != rows.stop:
            path = self._path / self.manifest.name
            raise Damaged(f"{path} is damaged: it lacks row {reached} of {name}")
        if not parts:
            return torch.empty(0, *stored.shape[1:], dtype=DTYPES[stored.dtype])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def piece(self, stored: Stored, piece: Piece) -> torch.Tensor:
        if piece.base is None:
            shape = (piece.stop - piece.start, *stored.shape[1:])
            tensor = torch.zeros(shape, dtype=DTYPES[stored.dtype])
        else:
            tensor = self._get(*piece.base)
            tensor = tensor.clone() if piece.patches else tensor
        for file, key in piece.patches:
            as_rows(tensor)[self._get(file, key + ROWS).numpy()] = as_rows(self._get(file, key))
        return tensor

    def peek(self, file: str, key: str) -> torch.Tensor:
        """A view of one entry of a file. The pages read through it are let go when it is."""
        tensor: torch.Tensor = safe_open(self._path / file, framework="pt").get_tensor(key)
        return tensor

    def let_go(self) -> None:
        """The pages that were read so far count as memory in use until their file is closed."""
        self._open.clear()

    def _get(self, file: str, key: str) -> torch.Tensor:
        if file not in self._open:
            self._open[file] = safe_open(self._path / file, framework="pt")
        tensor: torch.Tensor = self._open[file].get_tensor(key)
        return tensor

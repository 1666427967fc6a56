"""Decide what a save must write: nothing for an unchanged tensor, changed rows for a table.

Everything is found by comparing bytes, so it is lossless whatever the optimizer did.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from safetensors import SafetensorError

from steadyrun.base import files
from steadyrun.errors import Damaged
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.store.manifest import File, Piece, Place, Stored
from steadyrun.store.reader import ROWS, Reader
from steadyrun.store.snapshot import Shard
from steadyrun.store.tensor_file import as_rows, dtype_code

LONGEST_CHAIN = 16  # patches, before a table is written whole again
_SMALLEST_TABLE = 1 << 16
_FEWEST_ROWS = 512
_SAMPLED_ROWS = 128
_COMPARED_BYTES = 1 << 22  # at a time
# A file is not kept alive for less than this share of its bytes.
_WORTH_KEEPING = 0.05

Samples = dict[Place, np.ndarray]  # of tables as they were written; see `_sample`


@dataclass
class Delta:
    tensors: dict[str, Stored] = field(default_factory=dict)
    reused: dict[str, File] = field(default_factory=dict)
    contents: dict[str, dict[str, torch.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    samples: Samples = field(default_factory=dict)  # for the next plan


def plan(
    shards: Mapping[str, Shard],
    previous: Reader | None,
    file_for: Callable[[str], str],
    samples: Samples | None = None,
) -> Delta:
    """What to write for `shards`, given the last checkpoint. `file_for(name)` names a new file.

    The `samples` of the last plan spare a densely trained model all reading of the old files.
    """
    sums = {k: s.checksum or files.checksum(raw_bytes(s.tensor)) for k, s in shards.items()}
    old_files = previous.manifest.files if previous else {}
    delta = Delta(samples={k: v for k, v in (samples or {}).items() if k[0] in old_files})
    bases = _bases(shards, sums, previous, delta.samples) if previous else {}
    seen: dict[tuple[object, ...], Piece] = {}  # tied weights, among others, are written once
    for name, shard in shards.items():
        tensor, code = shard.tensor, dtype_code(shard.tensor)
        content = (sums[name], code, tensor.shape, shard.start)
        fresh = Piece(shard.start, shard.stop, sums[name], None)
        old, file = bases.get(name), file_for(name)
        if shard.external:
            piece = fresh
        elif content in seen:
            piece = seen[content]
        elif old and old.checksum == sums[name]:
            piece = old
        elif (rows := _changed_rows(tensor, old, previous)) is not None:
            base = old or fresh
            patch = torch.empty(len(rows), tensor.shape[1], dtype=tensor.dtype)
            as_rows(patch)[...] = as_rows(tensor)[rows]
            delta.contents[file] |= {name: patch, name + ROWS: torch.from_numpy(rows)}
            piece = replace(base, checksum=sums[name], patches=(*base.patches, (file, name)))
        else:
            delta.contents[file][name] = tensor
            piece = replace(fresh, base=(file, name))
            if _is_table(tensor):
                delta.samples[file, name] = _sample(as_rows(tensor))
        if not shard.external:
            seen[content] = piece
        delta.tensors[name] = Stored(code, shard.shape, (piece,), shard.external)
    used = {file for stored in delta.tensors.values() for file in stored.files}
    delta.reused = {k: v for k, v in old_files.items() if k in used}
    return delta


def _bases(
    shards: Mapping[str, Shard], sums: Mapping[str, str], previous: Reader, samples: Samples
) -> dict[str, Piece]:
    """The earlier pieces that are worth building on, and whose files are still whole."""
    found = {}
    for name, shard in shards.items():
        stored = previous.manifest.tensors.get(name)
        if stored and (stored.dtype, stored.shape) == (dtype_code(shard.tensor), shard.shape):
            for piece in stored.pieces:
                if (piece.start, piece.stop) == (shard.start, shard.stop) and not stored.external:
                    found[name] = piece
    useful = {
        name: piece
        for name, piece in found.items()
        if piece.checksum == sums[name]
        or _looks_patchable(shards[name].tensor, piece, previous, samples)
    }
    wanted: Counter[str] = Counter()
    for name, piece in useful.items():
        wanted.update(dict.fromkeys(piece.files, shards[name].tensor.nbytes))
    sound = {
        file
        for file, size in wanted.items()
        if size >= _WORTH_KEEPING * previous.manifest.files[file].size and _is_whole(previous, file)
    }
    return {name: piece for name, piece in useful.items() if sound.issuperset(piece.files)}


def _is_whole(reader: Reader, file: str) -> bool:
    try:
        reader.verify([file])
    except Damaged:
        return False
    return True


def _is_table(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and len(tensor) >= _FEWEST_ROWS and tensor.nbytes >= _SMALLEST_TABLE


def _sample(rows: np.ndarray) -> np.ndarray:
    """The sums of a few rows' bits. A row that has changed hardly ever keeps its sum."""
    sums: np.ndarray = rows[:: len(rows) // _SAMPLED_ROWS].sum(axis=1)
    return sums


def _looks_patchable(tensor: torch.Tensor, old: Piece, previous: Reader, samples: Samples) -> bool:
    """A guess from a few rows, which spares a densely trained matrix a comparison of all."""
    if not _is_table(tensor) or len(old.patches) >= LONGEST_CHAIN:
        return False
    if old.base in samples:
        return _is_near(tensor, samples[old.base])
    try:
        return _is_near(tensor, _sample(_base_rows(tensor, old, previous)))
    except (SafetensorError, OSError, ValueError):  # the file has not been verified yet
        return False


def _is_near(tensor: torch.Tensor, sample: np.ndarray | int) -> bool:
    return bool((_sample(as_rows(tensor)) != sample).mean() <= 0.75)


def _changed_rows(
    tensor: torch.Tensor, old: Piece | None, previous: Reader | None
) -> np.ndarray | None:
    """The rows that differ from `old`, or from zeros; None if writing them all is as good."""
    if not (old or (_is_table(tensor) and _is_near(tensor, 0))):  # `old` has passed that test
        return None
    new, base = as_rows(tensor), _base_rows(tensor, old, previous)
    stride = max(_COMPARED_BYTES // new[0].nbytes, 1)
    spans = (slice(start, start + stride) for start in range(0, len(new), stride))
    differs = np.concatenate([(new[span] != base[span]).any(axis=1) for span in spans])
    if previous and old:
        for file, key in old.patches:  # a row's last patch has the last word
            rows = previous.peek(file, key + ROWS).numpy()
            differs[rows] = (new[rows] != as_rows(previous.peek(file, key))).any(axis=1)
    rows = np.flatnonzero(differs)
    return rows if len(rows) <= len(new) // 2 else None


def _base_rows(tensor: torch.Tensor, old: Piece | None, previous: Reader | None) -> np.ndarray:
    if previous and old and old.base:
        return as_rows(previous.peek(*old.base))
    return np.broadcast_to(np.uint8(0), tensor.shape)

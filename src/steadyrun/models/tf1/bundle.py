"""TensorFlow's own format: `PREFIX.index` says where each variable lies in `PREFIX.data-*`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from steadyrun.models.tf1.folder import Folder
from steadyrun.models.tf1.table import Message, checksum, read_table

_DTYPES = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}
_MOST_DIMENSIONS = 8


@dataclass(frozen=True)
class _Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int


def read_bundle(
    folder: Folder, prefix: str, wanted: Callable[[str], object]
) -> dict[str, torch.Tensor]:
    """The wanted variables, each verified by its checksum. Damage raises `ValueError`."""
    records = dict(read_table(folder.read(f"{prefix}.index")))
    header = Message(records.pop(b"", b""))
    shards, big_endian = header.number(1), header.number(2)
    if big_endian:
        raise ValueError("a big-endian machine wrote it")
    names = {key.decode(errors="replace"): record for key, record in records.items()}
    entries = {name: _entry(name, record) for name, record in names.items() if wanted(name)}

    tensors = {}
    claimed: Counter[int] = Counter()
    for name, entry in entries.items():
        file = f"{prefix}.data-{entry.shard:05}-of-{shards:05}"
        if file not in folder.names:
            raise ValueError(f"{file} is missing")
        data = folder.view(file)
        claimed[entry.shard] += entry.size  # so that entries cannot claim the same bytes twice
        if max(entry.offset + entry.size, claimed[entry.shard]) > len(data):
            raise ValueError(f"{file} is cut short")
        stored = data[entry.offset : entry.offset + entry.size]
        if checksum(bytes(stored)) != entry.checksum:
            raise ValueError(f"{name} fails its checksum in {file}")
        tensors[name] = torch.frombuffer(bytearray(stored), dtype=entry.dtype).view(entry.shape)
    return tensors


def _entry(name: str, record: bytes) -> _Entry:
    """Parse a `BundleEntryProto`."""
    message = Message(record)
    dtype = _DTYPES.get(message.number(1))
    if dtype is None or message.messages(7):
        raise ValueError(f"{name} is not one whole tensor of floating-point numbers")
    shape = tuple(size.number(1) for part in message.messages(2) for size in part.messages(2))
    entry = _Entry(dtype, shape, *(message.number(field) for field in (3, 4, 5, 6)))
    if len(shape) > _MOST_DIMENSIONS or not 0 < math.prod(shape) * dtype.itemsize == entry.size:
        raise ValueError(f"the shape of {name} does not match its size")
    return entry

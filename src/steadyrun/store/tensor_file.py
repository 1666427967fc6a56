"""Write a safetensors file. The library reads them, but its writer cannot hash as it goes."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import xxhash

from steadyrun.base import files
from steadyrun.errors import BadInput
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.store.manifest import File

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {code: dtype for dtype, code in _CODES.items()}

_CHUNK = 1 << 20  # small enough to be still in the processor's cache when it is copied


def dtype_code(tensor: torch.Tensor) -> str:
    if tensor.dtype not in _CODES:
        raise BadInput(f"A checkpoint cannot hold a tensor of type {tensor.dtype}.")
    return _CODES[tensor.dtype]


def as_rows(table: torch.Tensor) -> np.ndarray:
    """A view of a matrix as integers, for which -0.0 differs from 0.0 and a NaN equals itself."""
    return np.frombuffer(raw_bytes(table), f"u{table.element_size()}").reshape(table.shape)


def write(
    path: Path, tensors: Mapping[str, torch.Tensor], give_way: Callable[[], object] = lambda: None
) -> File:
    """`give_way` is called between chunks, and may block."""
    # Widest types first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header, size = {}, 0
    for name, tensor in ordered:
        span = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": dtype_code(tensor), "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    digest = xxhash.xxh3_128(head)

    def chunks() -> Iterator[files.Chunk]:
        yield head
        for _, tensor in ordered:
            content = raw_bytes(tensor)
            for offset in range(0, len(content), _CHUNK):
                give_way()
                chunk = content[offset : offset + _CHUNK]
                digest.update(chunk)
                yield chunk

    files.write(path, chunks(), direct=True)
    return File(len(head) + size, digest.hexdigest())

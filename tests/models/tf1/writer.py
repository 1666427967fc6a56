"""Write checkpoints as TensorFlow 1 did."""

import json
import re

import h5py
import torch

from steadyrun.models.tf1.table import checksum
from tests.models.saved_models import TOKENIZER, write_files

DTYPES = {torch.float32: 1, torch.int64: 9, torch.bfloat16: 14, torch.float16: 19}


def variables(model):
    """The weights of a GPT-2 with OpenAI's names and shapes."""
    named = {}
    for name, tensor in model.hf_tensors().items():
        module, kind = name.removeprefix("transformer.").rsplit(".", 1)
        path = "model/" + re.sub(r"^h\.", "h", module).replace(".", "/")
        if module in ("wte", "wpe"):
            named[path] = tensor
        elif kind == "bias":
            named[f"{path}/b"] = tensor
        elif "ln_" in module:
            named[f"{path}/g"] = tensor
        else:
            named[f"{path}/w"] = tensor[None]
    return named


def raw(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def entry(dtype, shape, offset, size, crc):
    sizes = b"".join(field(2, field(1, length)) for length in shape)
    fields = field(1, dtype) + field(2, sizes) + field(4, offset) + field(5, size)
    return fields + varint(6 << 3 | 5) + crc.to_bytes(4, "little")


def block(records):
    body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in records.items())
    return body + bytes(4) + (1).to_bytes(4, "little")


def table(data_block):
    """An index file around one block, whatever that holds, with right checksums."""
    file, spans = b"", []
    for content in (data_block, block({}), block({b"n": varint(0) + varint(len(data_block))})):
        spans.append(varint(len(file)) + varint(len(content)))
        file += content + b"\0" + checksum(content + b"\0").to_bytes(4, "little")
    return file + b"".join(spans[1:]).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def bundle(tensors):
    """The records of the index, and the data file."""
    records, data = {b"": field(1, 1)}, bytearray()
    for name, tensor in sorted(tensors.items()):
        stored = raw(tensor)
        place = (len(data), len(stored), checksum(stored))
        records[name.encode()] = entry(DTYPES[tensor.dtype], tensor.shape, *place)
        data += stored
    return records, data


def write_bundle(folder, prefix, tensors):
    records, data = bundle(tensors)
    index = table(block(records))
    return write_files(folder, {f"{prefix}.index": index, f"{prefix}.data-00000-of-00001": data})


def write_hdf5(path, tensors):
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            file[f"{name}:0"] = tensor.numpy()
    return path


def write_companions(folder, heads=2):
    hparams = json.dumps({"n_head": heads}).encode()
    return write_files(folder, {"hparams.json": hparams, **TOKENIZER.files()})

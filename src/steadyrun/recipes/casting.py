"""Exported weights in 16 bits."""

import json
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from steadyrun.errors import BadInput

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def cast_folder(folder: Path, dtype: str) -> None:
    """Round every file of weights in `folder`, and say so in the config beside it."""
    if dtype not in _DTYPES:
        return
    for path in folder.rglob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata()
            tensors = {name: _cast(name, file.get_tensor(name), dtype) for name in names}
        path.unlink()  # tensors that were not cast still map it
        safetensors.torch.save_file(tensors, path, metadata)
    for path in folder.rglob("config.json"):
        config = json.loads(path.read_bytes())
        name = str(_DTYPES[dtype]).removeprefix("torch.")
        config |= {key: name for key in ("dtype", "torch_dtype") if key in config or key == "dtype"}
        path.write_text(json.dumps(config, indent=2))


def _cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    cast = tensor.to(_DTYPES[dtype])
    if (cast.isinf() & tensor.isfinite()).any():
        raise BadInput(f"{name} has values too large for {dtype}. Use --dtype bf16 or fp32.")
    return cast

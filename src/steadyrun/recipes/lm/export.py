"""Write a language model in Hugging Face's layout: whole, or as an adapter for peft."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from steadyrun.base.console import say, warn
from steadyrun.base.files import new_folder
from steadyrun.errors import BadInput
from steadyrun.models import lora
from steadyrun.models.gpt2 import GPT2
from steadyrun.models.hub import quiet_transformers
from steadyrun.models.pretrained import Pretrained
from steadyrun.recipes.casting import cast_folder
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.chat.data import trained_plain
from steadyrun.recipes.lm.loading import (
    load_tokenizer,
    model_files,
    open_run,
    open_target,
    own_tokenizer,
)
from steadyrun.text.records.layout import ChatLayout

_ONE_SHARD = 1 << 60  # bytes


def export(
    target: Target,
    out: Path,
    adapter: bool = False,
    *,
    trust_remote_code: bool = False,
    base_dtype: str = "auto",
    dtype: str = "fp32",
) -> None:
    """Write `target` to the new folder `out`. Adapters are merged unless `adapter` is set."""
    with new_folder(out) as folder:
        if adapter:
            _write_adapter(target, folder, out, trust_remote_code)
        else:
            opened = open_target(
                target, trust_remote_code=trust_remote_code, base_dtype=base_dtype, dtype=dtype
            )
            _write_model(opened, folder)
        if trained_plain(target):
            layout = ChatLayout.choose("plain", load_tokenizer(target.name))
            _write_files(folder, layout.files())
        cast_folder(folder, dtype)


def _write_model(opened: Pretrained, folder: Path) -> None:
    model, tokenizer = opened.model, own_tokenizer(opened)
    if isinstance(model, GPT2):
        _write_tensors(folder / "model.safetensors", model.hf_tensors())
    else:
        with quiet_transformers():
            model.net.save_pretrained(folder, max_shard_size=_ONE_SHARD)
    _write_files(folder, model_files(model, tokenizer.end_id if tokenizer else None))
    if tokenizer:
        _write_files(folder, tokenizer.files())
    else:
        warn("The model has no tokenizer that fits its weights, so the export has none.")


def _write_adapter(target: Target, folder: Path, out: Path, trust_remote_code: bool) -> None:
    not_lora = BadInput(f"{target.name} is not a run with --lora. Leave out --adapter.")
    if not target.is_run:
        raise not_lora
    opened, origin = open_run(target, trust_remote_code=trust_remote_code)
    if not origin.lora:
        raise not_lora
    if origin.is_pinned:
        config, tensors = lora.extract(opened.model, origin.source, origin.revision)
    else:
        base = out.absolute() / lora.BASE
        config, tensors = lora.extract(opened.model, str(base), None)
        say(f"The hub does not have this adapter's base model, so it goes into {base}")
        lora.remove(opened.model, merge=False)
        (folder / lora.BASE).mkdir()
        _write_model(opened, folder / lora.BASE)
    tokenizer = own_tokenizer(opened)
    _write_files(folder, {lora.CONFIG: config, **(tokenizer.files() if tokenizer else {})})
    _write_tensors(folder / lora.WEIGHTS, tensors)


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)

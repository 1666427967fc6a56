"""Low-rank adapters, by peft, on our GPT-2 and on the models of transformers.

On disk an adapter is always in peft's layout for transformers' own class of the model.
"""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from steadyrun.errors import BadInput, require
from steadyrun.models.gpt2 import GPT2
from steadyrun.models.hub import import_transformers
from steadyrun.models.resizing import Model

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE = "base"  # the folder, inside an adapter's, of a base that is not on the hub


def add(model: Model, rank: int, dropout: float | None) -> None:
    """Freeze `model`, and give every matrix in its blocks an adapter that starts at zero."""
    is_ours = isinstance(model, GPT2)
    # Mamba's blocks read two of their matrices directly, which would bypass an adapter.
    is_mamba = any(name.endswith(".conv1d") for name, _ in model.named_modules())
    config = _peft().LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        # GPT-2 drops activations itself. Most later models have no layer to do it with.
        lora_dropout=0.0 if is_ours else dropout or 0.0,
        target_modules=["c_attn", "c_proj", "c_fc"] if is_ours else "all-linear",
        exclude_modules=["out_proj", "dt_proj"] if is_mamba else None,
        task_type="CAUSAL_LM",
    )
    try:
        _inject(model, config)
    except ValueError as error:
        raise BadInput(f"peft cannot adapt this model: {error}\nLeave out --lora.") from None
    except RuntimeError as error:
        raise BadInput(f"Cannot add adapters of rank {rank:,}: {error}\nLower --lora.") from None


def remove(model: Model, *, merge: bool) -> None:
    """Take the adapters off, perhaps adding them to the weights first."""
    host = _host(model)
    for name, layer in list(host.named_modules()):
        if isinstance(layer, _peft().tuners.tuners_utils.BaseTunerLayer):
            if merge:
                layer.merge()
            host.set_submodule(name, layer.get_base_layer())
    del host.peft_config
    model.requires_grad_(True)


def extract(model: Model, base: str, revision: str | None) -> tuple[bytes, dict[str, Tensor]]:
    """The contents of `CONFIG` and of `WEIGHTS`."""
    host: Any = _host(model)
    config = host.peft_config["default"].to_dict() | {
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
    }
    config["fan_in_fan_out"] |= isinstance(model, GPT2)  # transformers' layers are transposed
    tensors = _peft().get_peft_model_state_dict(host, save_embedding_layers=False)
    return (
        json.dumps(config, indent=2, sort_keys=True, default=sorted).encode(),
        {_prefix(model) + name: tensor for name, tensor in tensors.items()},
    )


def merge_saved(model: Model, folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Add the adapter in `folder`, whose weights are `tensors`, to the weights of `model`."""
    peft = _peft()
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if not isinstance(config, peft.LoraConfig) or config.modules_to_save:
            raise ValueError("it is more than plain LoRA")
        if isinstance(model, GPT2) and not isinstance(config.target_modules, str):
            modules = {name.removeprefix("transformer.") for name in config.target_modules or ()}
            config = dataclasses.replace(config, target_modules=sorted(modules) or "all-linear")
        _inject(model, config)
        state = {name.removeprefix(_prefix(model)): tensor for name, tensor in tensors.items()}
        report = peft.set_peft_model_state_dict(_host(model), state)
        if odd := [*report.unexpected_keys, *(k for k in report.missing_keys if "lora_" in k)]:
            raise ValueError(f"{odd[0]} is in only one of the two")
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise BadInput(
            f"The adapter in {folder} does not fit its base model: {error}. "
            "Merge it with peft, and give the merged model's folder."
        ) from None
    remove(model, merge=True)


def _inject(model: Model, config: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft puts it right by itself
        _peft().inject_adapter_in_model(config, _host(model))


def _host(model: Model) -> nn.Module:
    return model if isinstance(model, GPT2) else model.net


def _prefix(model: Model) -> str:
    return "base_model.model.transformer." if isinstance(model, GPT2) else "base_model.model."


def _peft() -> Any:
    import_transformers()
    return require("peft", "hf")

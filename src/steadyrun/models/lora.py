"""Low-rank adapters, by peft, on our GPT-2 and on the models of transformers.

On disk an adapter is always in peft's layout for transformers' own class of the model.
"""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from steadyrun.base.console import errors_only
from steadyrun.errors import BadInput, require
from steadyrun.models import lean
from steadyrun.models.gpt2 import GPT2
from steadyrun.models.kernels.matmul import Linear
from steadyrun.models.resizing import Model

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE = "base"  # the folder, inside an adapter's, of a base that is not on the hub

_HEAD = "lm_head"


def add(
    model: Model,
    rank: int,
    dropout: float | None,
    alpha: float | None = None,
    targets: Sequence[str] = (),
) -> None:
    """Freeze `model`, and give it adapters that start at zero.

    They go on the layers named in `targets`, or else on every matrix in the blocks.
    """
    is_ours = isinstance(model, GPT2)
    if _HEAD in targets:
        _give_head_a_layer(model)
    _check_targets(model, targets)
    usual = ["c_attn", "c_proj", "c_fc"] if is_ours else "all-linear"
    # Mamba's blocks read two of their matrices directly, which would bypass an adapter.
    is_mamba = any(name.endswith(".conv1d") for name, _ in model.named_modules())
    config = _peft().LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        # GPT-2 drops activations itself. Most later models have no layer to do it with.
        lora_dropout=0.0 if is_ours else dropout or 0.0,
        target_modules=list(targets) or usual,
        exclude_modules=["out_proj", "dt_proj"] if is_mamba else None,
        task_type="CAUSAL_LM",
    )
    try:
        _inject(model, config)
    except ValueError as error:
        raise BadInput(f"peft cannot adapt this model: {error}\nLeave out --lora.") from None
    except RuntimeError as error:
        raise BadInput(f"Cannot add adapters of rank {rank:,}: {error}\nLower --lora.") from None
    lean.use_kernels(model, _peft().tuners.lora.Linear)
    if any(map(_is_adapted, _ends(model)[1:])):
        model.has_plain_head = False  # the fused loss would read the matrix and pass the adapter by


def remove(model: Model, *, merge: bool) -> None:
    """Take the adapters off, perhaps adding them to the weights first."""
    host = _host(model)
    if merge and any(map(_is_adapted, _ends(model))):
        _untie(model)
    # From the inside out, since the adapters of a layer of experts wrap each other.
    for name, layer in reversed(list(host.named_modules())):
        if _is_adapted(layer):
            if merge:
                layer.merge()
            host.set_submodule(name, layer.get_base_layer())
    if isinstance(model, GPT2) and model.architecture.tied:
        model.lm_head, model.has_plain_head = None, True  # the layer was only there for an adapter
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
        {_prefix(model, name) + name: tensor for name, tensor in tensors.items()},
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
        if any(f".{_HEAD}." in name for name in tensors):
            _give_head_a_layer(model)
        _inject(model, config)
        state = {name.removeprefix(_prefix(model, name)): part for name, part in tensors.items()}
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
    with warnings.catch_warnings(), errors_only("bitsandbytes"):  # which peft imports if it can
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft puts it right by itself
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # merging unties them
        _peft().inject_adapter_in_model(config, _host(model))


def _host(model: Model) -> nn.Module:
    return model if isinstance(model, GPT2) else model.net


def _prefix(model: Model, name: str) -> str:
    is_in_body = isinstance(model, GPT2) and _HEAD not in name
    return "base_model.model.transformer." if is_in_body else "base_model.model."


def _is_adapted(layer: nn.Module) -> bool:
    return isinstance(layer, _peft().tuners.tuners_utils.BaseTunerLayer)


def _ends(model: Model) -> list[Any]:
    """The table of tokens, and the output layer if there is one."""
    if isinstance(model, GPT2):
        return [model.wte, model.lm_head] if model.lm_head else [model.wte]
    layers = model.net.get_input_embeddings(), model.net.get_output_embeddings()
    return [layer for layer in layers if layer is not None]


def _give_head_a_layer(model: Model) -> None:
    """Our tied GPT-2 has no module there for an adapter to wrap."""
    if isinstance(model, GPT2) and model.lm_head is None:
        table = model.wte.get_base_layer() if _is_adapted(model.wte) else model.wte
        model.lm_head = Linear(model.architecture.width, model.vocab_size, False, "meta")
        model.lm_head.weight = table.weight


def _untie(model: Model) -> None:
    """An adapter on one of two layers that share a matrix must not be added to the other."""
    _give_head_a_layer(model)
    table, *heads = (end.get_base_layer() if _is_adapted(end) else end for end in _ends(model))
    for head in heads:
        if head.weight is table.weight:
            head.weight = nn.Parameter(table.weight.detach().clone())
    if isinstance(model, GPT2):
        model.architecture = dataclasses.replace(model.architecture, tied=False)
    else:
        model.net.config.tie_word_embeddings = model.config.tie_word_embeddings = False


def _check_targets(model: Model, targets: Sequence[str]) -> None:
    """peft is content if any one of them is found."""
    modules = dict(_host(model).named_modules())
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            layers = (n for n, m in modules.items() if isinstance(m, nn.Linear | nn.Embedding))
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise BadInput(
                f"The model has no layer {target!r}. Give --lora-targets from: {','.join(known)}."
            )


def _peft() -> Any:
    return require("peft", "hf")

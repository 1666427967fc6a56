"""A Hugging Face encoder with a head, from a name or a folder, or rebuilt from a run's assets."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from steadyrun.errors import BadInput
from steadyrun.models import hub

Head = Literal["AutoModelForQuestionAnswering", "AutoModelForSequenceClassification"]

_FILES = ("config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", *hub.WEIGHTS)
_SAFE = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Encoder:
    model: nn.Module  # in fp32 and in training mode
    tokenizer: Any  # a fast tokenizer of transformers
    assets: dict[str, bytes]  # the config and the tokenizer, as transformers saves them
    positions: int  # the most tokens that the model reads
    untrained: tuple[str, ...] = ()  # parameters that the source lacked, such as a new head

    def set_dropout(self, rate: float | None) -> None:
        """None leaves the model's own."""
        for module in self.model.modules():
            if isinstance(module, nn.Dropout) and rate is not None:
                module.p = rate


def load_encoder(name: str, head: Head, **changes: Any) -> Encoder:
    """A pretrained encoder. `changes`, such as `id2label`, go into its config."""
    transformers = hub.import_transformers()
    folder, _ = hub.fetch(name, _FILES)
    with _explaining(name), tempfile.TemporaryDirectory() as saved:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFE)
        # Without its files, transformers makes up a tokenizer of special tokens alone.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer.json")
        model, report = getattr(transformers, head).from_pretrained(
            folder,
            config=transformers.AutoConfig.from_pretrained(folder, **_SAFE, **changes),
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # a head for other labels starts afresh
            output_loading_info=True,
            **_SAFE,
        )
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(saved)
        tokenizer.save_pretrained(saved)
        assets = {path.name: path.read_bytes() for path in Path(saved).iterdir() if path.is_file()}
    # Weights mapped from a file are not aligned as a resumed run's are, and sums depend on that.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    untrained = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    return Encoder(model.train(), tokenizer, assets, _positions(model, tokenizer), tuple(untrained))


def trained_classes(name: str) -> list[str]:
    """The classes of a sequence classifier, in the order of its head. Other models have none."""
    transformers = hub.import_transformers()
    folder, _ = hub.fetch(name, _FILES)
    with _explaining(name):
        config = transformers.AutoConfig.from_pretrained(folder, **_SAFE)
        if not any("SequenceClassification" in each for each in config.architectures or ()):
            return []
        return [str(config.id2label[index]) for index in range(config.num_labels)]


def rebuild_encoder(assets: Mapping[str, bytes], head: Head) -> Encoder:
    """The encoder that `assets` describe, without the hub. Its weights are yet to be loaded."""
    transformers = hub.import_transformers()
    with _explaining("The saved model"), tempfile.TemporaryDirectory() as folder:
        for name, content in assets.items():
            (Path(folder) / name).write_bytes(content)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFE)
        config = transformers.AutoConfig.from_pretrained(folder, **_SAFE)
        model = getattr(transformers, head).from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    return Encoder(model.train(), tokenizer, dict(assets), _positions(model, tokenizer))


def _positions(model: Any, tokenizer: Any) -> int:
    rows = getattr(model.config, "max_position_embeddings", 0)
    # RoBERTa and its kin number positions from just after the padding id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    rows -= 0 if padding is None else padding + 1
    return int(rows if rows > 0 else tokenizer.model_max_length)


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with hub.quiet_transformers():
            yield
    except Exception as error:  # tokenizers and safetensors raise plain exceptions
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise BadInput(
            f"{name} cannot serve as an encoder: {cause}. Give a model like BERT that "
            "transformers loads without custom code, with safetensors weights and a tokenizer."
        ) from None

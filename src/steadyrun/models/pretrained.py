"""Open a model that is not a run: from the hub, a folder, an adapter or TensorFlow 1."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from steadyrun.base.console import say
from steadyrun.errors import BadInput
from steadyrun.models import hollow, hub, lora
from steadyrun.models.gpt2 import GPT2, Architecture, Unsupported
from steadyrun.models.resizing import Model
from steadyrun.models.tf1 import checkpoint as tf1
from steadyrun.models.wrapper import Wrapper, converted_tokenizer
from steadyrun.runtime import deferred
from steadyrun.text.tokenizer import TOKENIZER_FILES

_GPT2_VOCAB_SIZE = 50257
_CONFIGS = ("config.json", "generation_config.json", lora.CONFIG)
_VOCABULARIES = {"tokenizer.json", "merges.txt", "vocab.bpe"}
_SENTENCEPIECE = "*.model"


@dataclass(frozen=True)
class Pretrained:
    model: Model
    tokenizer_files: dict[str, bytes]  # empty if it has none
    revision: str | None = None  # the commit on the hub that holds just these weights
    dtype: str = "fp32"  # of the matrices in its files


def full_name(name: str) -> str:
    """An absolute path, or a name on the hub."""
    if hub.is_path(name) or Path(f"{name}.index").is_file():
        return str(hub.local_path(name).absolute())
    return hub.long_name(name)


def open_model(name: str, revision: str | None = None, *, trust_remote_code: bool) -> Pretrained:
    """With all its weights, in fp32."""
    opened = open_deferred(name, revision, trust_remote_code=trust_remote_code)
    deferred.load_all(opened.model)
    return opened


def open_deferred(name: str, revision: str | None = None, *, trust_remote_code: bool) -> Pretrained:
    """Weights that are stored just as the model has them are not read yet."""
    name = full_name(name)
    if checkpoint := _old_checkpoint(name):
        config, tensors = checkpoint.read()
        model: Model = GPT2.from_hf_tensors(Architecture.from_hf(config), tensors)
        files = checkpoint.files(TOKENIZER_FILES)
        if not files.keys() & _VOCABULARIES:
            files = tokenizer_files("gpt2") if model.vocab_size == _GPT2_VOCAB_SIZE else {}
        return Pretrained(model, files)

    code = ("*.py",) if trust_remote_code else ()
    patterns = (*_CONFIGS, *TOKENIZER_FILES, _SENTENCEPIECE, *code, *hub.WEIGHTS, lora.WEIGHTS)
    folder, revision = hub.fetch(name, patterns, revision)
    files = _tokenizer_files(name, folder, trust_remote_code=trust_remote_code)
    if _has_model(folder):
        model, dtype = _model(name, folder, trust_remote_code)
        return Pretrained(model, files, revision, dtype)
    base = open_model(*_base_of(folder), trust_remote_code=trust_remote_code)
    lora.merge_saved(base.model, folder, _read_tensors([folder / lora.WEIGHTS]))
    return Pretrained(base.model, files or base.tokenizer_files)


def tokenizer_files(name: str, revision: str | None = None) -> dict[str, bytes]:
    """The files of a model's tokenizer, without reading its weights."""
    name = full_name(name)
    if checkpoint := _old_checkpoint(name):
        files = checkpoint.files(TOKENIZER_FILES)
        return files if files.keys() & _VOCABULARIES else tokenizer_files("gpt2")
    folder, _ = hub.fetch(name, (*_CONFIGS, *TOKENIZER_FILES, _SENTENCEPIECE), revision)
    files = _tokenizer_files(name, folder, trust_remote_code=False)
    return (
        files
        if files or not (folder / lora.CONFIG).exists()
        else tokenizer_files(*_base_of(folder))
    )


def _old_checkpoint(name: str) -> tf1.Checkpoint | None:
    path = Path(name)
    return tf1.find(path) if path.is_absolute() and not any(path.glob("*.safetensors")) else None


def _has_model(folder: Path) -> bool:
    return not (folder / lora.CONFIG).exists() or any(folder.glob(hub.WEIGHTS[0]))


def _model(name: str, folder: Path, trust_remote_code: bool) -> tuple[Model, str]:
    """The model, and the type of the matrices in its files."""
    config, tensors = _read_json(folder / "config.json"), {}
    with contextlib.suppress(OSError, safetensors.SafetensorError):  # reading them will say why
        tensors = hollow.list_tensors(_shards(folder))
    model: Model
    try:
        architecture = Architecture.from_hf(config)
    except Unsupported:
        found = None if config.get("quantization_config") else _as_stored(folder, tensors)
        model = found or Wrapper.load(name, folder, trust_remote_code=trust_remote_code)
    else:
        model = hollow.gpt2(architecture)
        if not hollow.attach(model, tensors):
            model = GPT2.from_hf_tensors(architecture, _read_tensors(_shards(folder)))
    return model, hollow.matrix_type(tensors)


def _as_stored(folder: Path, tensors: dict[str, hollow.InFile]) -> Wrapper | None:
    """None leaves it to transformers, which converts other layouts and names what is wrong."""
    files = {
        path.name: path.read_bytes() for path in map(folder.joinpath, _CONFIGS) if path.exists()
    }
    if b"auto_map" in files["config.json"]:  # its own code may load in its own way
        return None
    with contextlib.suppress(Exception), hub.quiet_transformers():
        with hollow.building():
            model = Wrapper.from_assets(files, trust_remote_code=False)
        if hollow.attach(model, tensors) and hollow.is_causal(model, tensors):
            return model
    return None


def _base_of(folder: Path) -> tuple[str, str | None]:
    """The name and revision of the model that the adapter in `folder` was trained on."""
    if (folder / lora.BASE / "config.json").is_file():
        return str(folder / lora.BASE), None
    config = _read_json(folder / lora.CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (base and isinstance(base, str)) or Path(full_name(base), lora.CONFIG).exists():
        raise BadInput(f"Set base_model_name_or_path in {folder / lora.CONFIG} to a whole model.")
    say(f"{folder} is an adapter for {base}")
    return base, revision


def _tokenizer_files(name: str, folder: Path, *, trust_remote_code: bool) -> dict[str, bytes]:
    paths = [folder / file for file in TOKENIZER_FILES]
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    if files.keys() & _VOCABULARIES:
        return files
    if any(folder.glob(_SENTENCEPIECE)):
        return converted_tokenizer(name, folder, trust_remote_code=trust_remote_code)
    return {}


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise BadInput(f"{index} has no weight_map. Fetch or export the model again.")
    return sorted({folder / Path(str(file)).name for file in places.values()})


def _read_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors = {}
    for path in paths:
        try:
            tensors.update(safetensors.torch.load_file(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise _unreadable(path, error) from None
    return tensors


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> BadInput:
    cause = getattr(error, "strerror", None) or error
    return BadInput(f"Cannot read {path}: {cause}. Fetch or export the model again.")

"""A language model and its tokenizer, from whatever a user names, for training or for use."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

import steadyrun as sr
from steadyrun.base.console import warn
from steadyrun.errors import BadInput
from steadyrun.models import lora as adapters
from steadyrun.models.causal import LanguageModel
from steadyrun.models.gpt2 import GPT2, Architecture, Unsupported
from steadyrun.models.pretrained import Pretrained, full_name, open_model, tokenizer_files
from steadyrun.models.resizing import Model, Shape, resize
from steadyrun.models.wrapper import Wrapper
from steadyrun.recipes.bundle import refuse_choice_of_weights
from steadyrun.recipes.job import Target, load_target
from steadyrun.text.source import CHAR, Source, covering_tokenizer
from steadyrun.text.tokenizer import Tokenizer, tokenizer_from_files

SCRATCH = "scratch"

_SCRATCH_SHAPE = Shape(layers=4, heads=4, width=128, positions=64, dropout=0.0)
_ORIGIN = "origin.json"


@dataclass(frozen=True)
class Loaded:
    model: LanguageModel
    tokenizer: Tokenizer
    # Only for training: what the fields of the same names in `Job` need.
    assets: dict[str, bytes] = dataclasses.field(default_factory=dict)
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    save_frozen: bool = True
    freeze_names: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """How a run's model was made, which the run keeps among its assets."""

    name: str  # as the user wrote it
    source: str  # in full
    revision: str | None
    shape: Shape
    lora: int | None
    is_pinned: bool  # the frozen weights are those of `revision`, and checkpoints leave them out
    lora_alpha: float | None = None
    lora_targets: Sequence[str] = ()

    @classmethod
    def read(cls, assets: Mapping[str, bytes]) -> Self:
        fields = json.loads(assets[_ORIGIN])
        return cls(**fields | {"shape": Shape(**fields["shape"])})


def for_training(
    name: str,
    *,
    tokenizer: Tokenizer | None,
    layers: int | None,
    heads: int | None,
    width: int | None,
    positions: int | None,
    dropout: float | None,
    lora: int | None,
    trust_remote_code: bool,
    assets: Mapping[str, bytes],
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] = (),
) -> Loaded:
    """The model of a run. None means "not given".

    With the `assets` of an earlier start, this is that start's model, ready for its checkpoint.
    The identity still states what is asked for now, so that the run can refuse a difference.
    """
    wanted = Shape(layers, heads, width, positions, dropout)
    source = name if name == SCRATCH else full_name(name)
    if assets:
        origin, own = Origin.read(assets), tokenizer_from_files(assets)
        model = _rebuild(origin, assets, trust_remote_code)
        source = origin.source if name == origin.name else source  # from any working directory
    else:
        if name == SCRATCH:
            base, own = _from_scratch(wanted, tokenizer, lora)
        else:
            base = open_target(Target(source), trust_remote_code=trust_remote_code)
            own = _choose_tokenizer(name, base, tokenizer)
        model, before = resize(base.model, wanted), Shape.of(base.model)
        shape = wanted.over(before)
        is_whole = (shape.layers, shape.positions) == (before.layers, before.positions)
        is_pinned = bool(lora and base.revision and is_whole)
        origin = Origin(
            name, source, base.revision, shape, lora, is_pinned, lora_alpha, lora_targets
        )
        record = json.dumps(dataclasses.asdict(origin), indent=2).encode()
        assets = own.files() | model_files(model, own.end_id) | {_ORIGIN: record}
        _prepare(model, origin)

    identity = {"model": source, **vars(wanted.over(origin.shape)), "lora": lora}
    return Loaded(
        model.train(),
        own,
        dict(assets),
        identity | {"tokenizer": (tokenizer or own).fingerprint},
        save_frozen=not origin.is_pinned,
        freeze_names={"embeddings": _embeddings(model)},
    )


def load(target: Target, *, trust_remote_code: bool = False, merge: bool = True) -> Loaded:
    """A run, folder, TensorFlow 1 checkpoint or hub model, in eval mode.

    Without `merge` a run's adapters stay apart, so that its other checkpoints fit the model too.
    """
    opened = open_target(target, trust_remote_code=trust_remote_code, merge=merge)
    return Loaded(opened.model.eval(), _choose_tokenizer(target.name, opened, None))


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of anything that `load` takes, without reading its weights."""
    target = Target(name)
    return tokenizer_from_files(_assets(target) if target.is_run else tokenizer_files(name))


def named_tokenizer(name: str, sources: Sequence[Source]) -> Tokenizer:
    """The tokenizer of a model, or with `char` the one that covers `sources`."""
    return covering_tokenizer(sources) if name == CHAR else load_tokenizer(name)


def open_target(target: Target, *, trust_remote_code: bool, merge: bool = True) -> Pretrained:
    if not target.is_run:
        refuse_choice_of_weights(target)
        return open_model(target.name, trust_remote_code=trust_remote_code)
    opened, origin = open_run(target, trust_remote_code=trust_remote_code)
    if origin.lora and merge:
        adapters.remove(opened.model, merge=True)
    return opened


def open_run(target: Target, *, trust_remote_code: bool) -> tuple[Pretrained, Origin]:
    """A run's model with the chosen weights, its adapters still apart."""
    assets = _assets(target)
    origin = Origin.read(assets)
    model = _rebuild(origin, assets, trust_remote_code)
    load_target(target, model)
    return Pretrained(model, assets), origin


def model_files(model: Model, end_id: int | None) -> dict[str, bytes]:
    """config.json, and whatever else but weights and tokenizer transformers needs."""
    if isinstance(model, Wrapper):
        return model.assets()
    config = model.architecture.to_hf() | {"bos_token_id": end_id, "eos_token_id": end_id}
    return {"config.json": json.dumps(config, indent=2).encode()}


def own_tokenizer(opened: Pretrained) -> Tokenizer | None:
    """The tokenizer that came with a model, unless it is damaged or has ids the model lacks."""
    if not opened.tokenizer_files:
        return None
    size = opened.model.vocab_size
    try:
        tokenizer = tokenizer_from_files(opened.tokenizer_files)
        if tokenizer.vocab_size > size:
            tokenizer = tokenizer_from_files(_without_surplus(tokenizer.files(), size))
    except BadInput as error:  # the weights are still worth having
        warn(str(error))
        return None
    return tokenizer if tokenizer.vocab_size <= size else None


def _without_surplus(files: dict[str, bytes], size: int) -> dict[str, bytes]:
    """People add a token for padding or images, and never give the model a row for it."""
    spec = json.loads(files["tokenizer.json"])
    spec["added_tokens"] = [token for token in spec.get("added_tokens") or () if token["id"] < size]
    return files | {"tokenizer.json": json.dumps(spec).encode()}


def _choose_tokenizer(name: str, opened: Pretrained, given: Tokenizer | None) -> Tokenizer:
    own, size = own_tokenizer(opened), opened.model.vocab_size
    if own and given and given.fingerprint != own.fingerprint:
        raise BadInput(
            f"{name} was trained with its own tokenizer. Leave out --tokenizer, "
            "or use --model scratch."
        )
    tokenizer = own or given
    if tokenizer is None or tokenizer.vocab_size > size:
        raise BadInput(
            f"{name} has no tokenizer that fits its weights, which know {size:,} tokens. Put the "
            "one it was trained with beside them: tokenizer.json, or encoder.json and vocab.bpe."
        )
    return tokenizer


def _from_scratch(
    wanted: Shape, tokenizer: Tokenizer | None, lora: int | None
) -> tuple[Pretrained, Tokenizer]:
    if lora:
        raise BadInput("--lora adapts a pretrained model. Leave it out with --model scratch.")
    tokenizer = tokenizer or load_tokenizer("gpt2")
    architecture = Architecture(tokenizer.vocab_size, **vars(wanted.over(_SCRATCH_SHAPE)))
    try:
        return Pretrained(GPT2(architecture), {}), tokenizer
    except RuntimeError:  # which is all that torch's allocator raises
        raise BadInput(
            "A model of this size does not fit in memory. Lower --width, --layers or --positions."
        ) from None


def _rebuild(origin: Origin, assets: Mapping[str, bytes], trust_remote_code: bool) -> Model:
    model: Model
    if origin.is_pinned:
        base = open_model(origin.source, origin.revision, trust_remote_code=trust_remote_code)
        model = resize(base.model, origin.shape)
    else:
        model = _blank(assets, trust_remote_code)
    _prepare(model, origin)
    return model


def _blank(assets: Mapping[str, bytes], trust_remote_code: bool) -> Model:
    model: Model
    try:
        architecture = Architecture.from_hf(json.loads(assets["config.json"]))
    except Unsupported:
        model = Wrapper.from_assets(assets, trust_remote_code=trust_remote_code)
    else:
        with torch.device("meta"):
            model = GPT2(architecture)
        model.to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, math.nan)  # a weight that no checkpoint replaces must show
    return model


def _prepare(model: Model, origin: Origin) -> None:
    # Weights mapped from a file are not aligned as a resumed run's are, and sums depend on that.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    if origin.lora:
        adapters.add(
            model, origin.lora, origin.shape.dropout, origin.lora_alpha, origin.lora_targets
        )


def _assets(target: Target) -> dict[str, bytes]:
    assets = sr.read_assets(target.name)
    if _ORIGIN not in assets:
        raise BadInput(f"{target.name} is not a run of `train lm`, so it has no language model.")
    return assets


def _embeddings(model: Model) -> tuple[str, ...]:
    """The tables of tokens and positions, and the output layer, which is usually one of them."""
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    wanted = {id(weight) for weight in (*tables, model.head)}
    return tuple(name for name, weight in model.named_parameters() if id(weight) in wanted)

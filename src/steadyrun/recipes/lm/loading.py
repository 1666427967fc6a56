"""A language model and its tokenizer, from whatever a user names, for training or for use."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

import steadyrun as sr
from steadyrun.base import launcher
from steadyrun.base.console import quiet, warn
from steadyrun.errors import BadInput
from steadyrun.models import frozen, hollow
from steadyrun.models import lora as adapters
from steadyrun.models.causal import LanguageModel
from steadyrun.models.gpt2 import GPT2, Architecture, Unsupported
from steadyrun.models.pretrained import Pretrained, full_name, open_deferred, tokenizer_files
from steadyrun.models.resizing import Model, Shape, resize
from steadyrun.models.wrapper import Wrapper
from steadyrun.recipes.bundle import refuse_choice_of_weights
from steadyrun.recipes.job import Request, Target, load_target
from steadyrun.recipes.lm.settings import SCRATCH
from steadyrun.runtime import deferred
from steadyrun.text.source import CHAR, Source, covering_tokenizer
from steadyrun.text.tokenizer import Tokenizer, tokenizer_from_files

_SCRATCH_SHAPE = Shape(layers=4, heads=4, width=128, positions=64, dropout=0.0)
_ORIGIN = "origin.json"
_SMALL = 500_000_000  # parameters; up to this many are cheap to hold in fp32, and quicker so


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
    base_dtype: str = "fp32"  # of the frozen matrices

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
    base_dtype: str = "auto",
    by_shard: bool = False,
) -> Loaded:
    """The model of a run. None means "not given".

    With the `assets` of an earlier start, this is that start's model, ready for its checkpoint.
    The identity still states what is asked for now, so that the run can refuse a difference.
    With `by_shard` the weights stay deferred, for each rank to read its own.
    """
    _check_base_dtype(base_dtype, lora, Origin.read(assets) if assets else None, by_shard)
    wanted = Shape(layers, heads, width, positions, dropout)
    source = name if name == SCRATCH else full_name(name)
    if assets:
        origin, own = Origin.read(assets), tokenizer_from_files(assets)
        model = _rebuild(origin, assets, trust_remote_code)
        source = origin.source if name == origin.name else source  # from any working directory
    else:
        if name == SCRATCH:
            base, own = _from_scratch(wanted, tokenizer, lora, by_shard)
        else:
            base = _open_base(Target(source), trust_remote_code)
            own = _choose_tokenizer(name, base, tokenizer)
        model, before = resize(base.model, wanted), Shape.of(base.model)
        shape = wanted.over(before)
        is_whole = (shape.layers, shape.positions) == (before.layers, before.positions)
        is_pinned = bool(lora and base.revision and is_whole)
        held = base.dtype if lora and base_dtype == "auto" else base_dtype.replace("auto", "fp32")
        origin = Origin(
            name, source, base.revision, shape, lora, is_pinned, lora_alpha, lora_targets, held
        )
        record = json.dumps(dataclasses.asdict(origin), indent=2).encode()
        assets = own.files() | model_files(model, own.end_id) | {_ORIGIN: record}
        _prepare(model, origin)
    if not by_shard:
        deferred.load_all(model)
    elif not any(map(deferred.is_deferred, model.parameters())) and name != SCRATCH:
        warn(f"{name} cannot be read shard by shard, so every rank loads it whole at first.")

    identity = {"model": source, **vars(wanted.over(origin.shape)), "lora": lora}
    return Loaded(
        model.train(),
        own,
        dict(assets),
        identity | {"tokenizer": (tokenizer or own).fingerprint},
        save_frozen=not origin.is_pinned,
        freeze_names={"embeddings": _embeddings(model)},
    )


def loads_by_shard(request: Request) -> bool:
    """A warm start is read into rank 0's model, which must then be whole."""
    is_sharded = request.chosen.get("parallel") == "fsdp" and launcher.place().size > 1
    return is_sharded and not request.common.init_from


def load(
    target: Target, *, trust_remote_code: bool = False, merge: bool = True, base_dtype: str = "fp32"
) -> Loaded:
    """A run, folder, TensorFlow 1 checkpoint or hub model, in eval mode.

    Without `merge` a run's adapters stay apart, so that its other checkpoints fit the model too.
    They also do on a narrow base, which would round their sum. The `base_dtype` "auto" is that of
    the run or the files, but fp32 for a small model that may be merged.
    """
    opened, origin = _open(target, trust_remote_code)
    model = opened.model
    if base_dtype == "auto":
        base_dtype = "fp32" if merge and frozen.count_weights(model) <= _SMALL else opened.dtype
    if origin and base_dtype != origin.base_dtype:
        frozen.widen(model, torch.float32 if base_dtype == "fp32" else torch.bfloat16)
    if base_dtype != "fp32":
        frozen.narrow(model.requires_grad_(False), base_dtype)
    elif origin and origin.lora and merge:
        adapters.remove(model, merge=True)
    deferred.load_all(model)
    return Loaded(model.eval(), _choose_tokenizer(target.name, opened, None))


def starting_model(run: str, trust_remote_code: bool) -> Model | None:
    """The pretrained model that a run began with, in eval mode. None for one from scratch."""
    origin = Origin.read(_assets(Target(run)))
    if origin.source == SCRATCH:
        return None
    if origin.lora:
        with quiet(True):
            model = _open_run(Target(run, "latest"), trust_remote_code)[0].model
        for name, parameter in model.named_parameters():
            if ".lora_" in name:  # all the rest was frozen
                parameter.data.zero_()
        return model.eval()
    if origin.revision:
        base = open_deferred(origin.source, origin.revision, trust_remote_code=trust_remote_code)
    else:
        warn(f"{run} began with {origin.source}, which is taken to be as it was then.")
        base = _open_base(Target(origin.source), trust_remote_code)
    deferred.load_all(model := resize(base.model, origin.shape))
    return model.eval()


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of anything that `load` takes, without reading its weights."""
    target = Target(name)
    return tokenizer_from_files(_assets(target) if target.is_run else tokenizer_files(name))


def named_tokenizer(name: str, sources: Sequence[Source]) -> Tokenizer:
    """The tokenizer of a model, or with `char` the one that covers `sources`."""
    return covering_tokenizer(sources) if name == CHAR else load_tokenizer(name)


def open_target(
    target: Target, *, trust_remote_code: bool, base_dtype: str = "auto", dtype: str = "fp32"
) -> Pretrained:
    """An ordinary model in fp32, with any adapters merged into a base rounded to `base_dtype`.

    For the `dtype` bf16 the layers of a narrow base are left in that, and never all in fp32.
    """
    opened, origin = _open(target, trust_remote_code)
    model = opened.model
    if base_dtype not in ("auto", opened.dtype):
        frozen.widen(model)
        frozen.narrow(model.requires_grad_(False), base_dtype)
    deferred.load_all(model)
    if dtype == "bf16":  # fp16 may overflow, which the caller must see in fp32
        _merge_into(model, torch.bfloat16)
    frozen.widen(model)
    if origin and origin.lora:
        adapters.remove(model, merge=True)
    return dataclasses.replace(opened, dtype="fp32")


def open_run(target: Target, *, trust_remote_code: bool) -> tuple[Pretrained, Origin]:
    """A run's model with its adapters still apart. A base that the run alone has is in fp32."""
    opened, origin = _open_run(target, trust_remote_code)
    if not origin.is_pinned:
        frozen.widen(opened.model)
    return opened, origin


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


def _open(target: Target, trust_remote_code: bool) -> tuple[Pretrained, Origin | None]:
    if target.is_run:
        return _open_run(target, trust_remote_code)
    return _open_base(target, trust_remote_code), None


def _open_base(target: Target, trust_remote_code: bool) -> Pretrained:
    if target.is_run:
        return open_target(target, trust_remote_code=trust_remote_code)
    refuse_choice_of_weights(target)
    return open_deferred(target.name, trust_remote_code=trust_remote_code)


def _open_run(target: Target, trust_remote_code: bool) -> tuple[Pretrained, Origin]:
    """The model as it was trained, with the chosen weights."""
    assets = _assets(target)
    origin = Origin.read(assets)
    model = _rebuild(origin, assets, trust_remote_code)
    load_target(target, model)
    deferred.load_all(model)
    return Pretrained(model, assets, dtype=origin.base_dtype), origin


def _merge_into(model: Model, dtype: torch.dtype) -> None:
    """One at a time, make each narrow layer an ordinary one in `dtype`, with its adapter added."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, frozen.NarrowLinear) and all(uses[p] == 1 for p in layer.parameters()):
            frozen.widen(layer)
            place = name.removesuffix(".base_layer")
            if place != name:
                adapted: Any = model.get_submodule(place)
                adapted.merge()
                model.set_submodule(place, layer)
            layer.to(dtype)


def _check_base_dtype(wanted: str, lora: int | None, origin: Origin | None, by_shard: bool) -> None:
    if wanted not in ("auto", "fp32") and not lora:
        raise BadInput(f"--base-dtype {wanted} is for a frozen base. Add --lora, or leave it out.")
    if origin and wanted not in ("auto", origin.base_dtype):
        raise BadInput(
            f"This run's base is in {origin.base_dtype}, which cannot change. "
            "Leave out --base-dtype, or name another folder for a new run."
        )
    if by_shard and "nf4" in (wanted, origin and origin.base_dtype):
        raise BadInput("fsdp cannot shard a 4-bit base. Use --parallel ddp or ordered.")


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
    wanted: Shape, tokenizer: Tokenizer | None, lora: int | None, by_shard: bool
) -> tuple[Pretrained, Tokenizer]:
    if lora:
        raise BadInput("--lora adapts a pretrained model. Leave it out with --model scratch.")
    tokenizer = tokenizer or load_tokenizer("gpt2")
    architecture = Architecture(tokenizer.vocab_size, **vars(wanted.over(_SCRATCH_SHAPE)))
    try:
        model = hollow.drawn_later(lambda: GPT2(architecture)) if by_shard else GPT2(architecture)
        return Pretrained(model, {}), tokenizer
    except RuntimeError:  # which is all that torch's allocator raises
        raise BadInput(
            "A model of this size does not fit in memory. Lower --width, --layers or --positions."
        ) from None


def _rebuild(origin: Origin, assets: Mapping[str, bytes], trust_remote_code: bool) -> Model:
    model: Model
    if origin.is_pinned:
        base = open_deferred(origin.source, origin.revision, trust_remote_code=trust_remote_code)
        model = resize(base.model, origin.shape)
    else:
        model = _blank(assets, trust_remote_code)
    _prepare(model, origin)
    return model


def _blank(assets: Mapping[str, bytes], trust_remote_code: bool) -> Model:
    try:
        return hollow.gpt2(Architecture.from_hf(json.loads(assets["config.json"])))
    except Unsupported:
        has_own_code = any(name.endswith(".py") for name in assets)  # which may write its weights
        with contextlib.nullcontext() if has_own_code else hollow.building():
            return hollow.blank(Wrapper.from_assets(assets, trust_remote_code=trust_remote_code))


def _prepare(model: Model, origin: Origin) -> None:
    # Weights mapped from a file are not aligned as a resumed run's are, and sums depend on that.
    for parameter in model.parameters():
        if not deferred.is_deferred(parameter):
            parameter.data = parameter.data.clone()
    if origin.lora:
        adapters.add(
            model, origin.lora, origin.shape.dropout, origin.lora_alpha, origin.lora_targets
        )
        frozen.narrow(model, origin.base_dtype)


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

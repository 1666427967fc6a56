"""`steadyrun train lm`: text and a model, made into a job."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import steadyrun as sr
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models import hub
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.sampling import Sampling
from steadyrun.models.kernels import matmul
from steadyrun.models.pretrained import full_name
from steadyrun.readers import kind
from steadyrun.recipes.job import Job, Request
from steadyrun.recipes.lm import defaults, loading
from steadyrun.recipes.lm.loading import named_tokenizer
from steadyrun.recipes.lm.samples import Sampler
from steadyrun.recipes.lm.settings import DEFAULT_MODEL, Train, parse_shares
from steadyrun.recipes.lm.windows import (
    Answers,
    Batch,
    Mixture,
    Windows,
    collate,
    count_targets,
    windows_of,
)
from steadyrun.text.corpus import ASSET, VAL, Corpus, Sources
from steadyrun.text.source import CHAR, Source
from steadyrun.text.tokenizer import Tokenizer
from steadyrun.text.vocabulary import Vocabulary

_USUAL_POSITIONS = 1024  # few models have fewer


def prepare(request: Request, settings: Train) -> Job:
    sources = Sources.find(request.data, request.common.val, settings)
    sources.check_shares(given_shares := parse_shares(settings.share))
    loaded, context = _model(request, settings, sources.all)
    model, tokenizer = loaded.model, loaded.tokenizer
    corpus = Corpus.load(sources, tokenizer, request.common.val_fraction)

    # One pass should see every token once, which only windows that stay in place do.
    recut = (request.chosen.get("epochs") or 2) > 1 if settings.recut is None else settings.recut
    train = {name: windows_of(text, context, recut=recut) for name, text in corpus.train.items()}
    held = {name: windows_of(text, context) for name, text in corpus.held.items()}
    is_mixed = len(train) > 1 and bool(held) and not sources.val
    scored = [len(windows) for windows in held.values()]
    sizes = defaults.Sizes.of(
        model, context, sum(map(len, train.values())), scored * (1 + is_mixed)
    )
    values = defaults.choose(request, settings, sizes) | {"context": context, "recut": recut}
    if held and VAL not in held and not is_mixed:
        values["best"] = f"{next(iter(held))}/loss:min"

    shares = corpus.shares(given_shares)
    loss = functools.partial(_loss, noise=settings.noise, vocab_size=tokenizer.vocab_size)
    tasks = {
        name: sr.Task(
            windows, loss, count=count_targets, collate=collate, share=shares[name], unit="tokens"
        )
        for name, windows in train.items()
    }
    sampler = Sampler(
        tokenizer,
        list(corpus.train.values()),
        settings.sample_prompt,
        Sampling(tokens=values["sample_tokens"], samples=settings.samples),
        settings.sample_every or values["sample_every"],
    )
    identity = {"context": context, "recut": recut, "noise": settings.noise, "share": given_shares}
    return Job(
        model=model,
        tasks=tasks if len(tasks) > 1 else next(iter(tasks.values())),
        evals=_evals(held, shares if is_mixed else None, values.get("eval_examples", 0)),
        defaults=values,
        identity=loaded.identity | identity,
        assets={ASSET: corpus.asset} | loaded.assets,
        hooks={"sample": sr.reporting(sampler)},
        machine={"training kernel": matmul.training_kernel()},
        freeze_names=loaded.freeze_names,
        save_frozen=loaded.save_frozen,
    )


def _loss(model: LanguageModel, batch: Batch, noise: float = 0.0, vocab_size: int = 0) -> Tensor:
    tokens, targets = batch
    if noise:
        replaced = torch.rand(tokens.shape, device=tokens.device) < noise
        tokens = torch.where(replaced, torch.randint_like(tokens, vocab_size), tokens)
    return model.loss(tokens, targets)


def _model(
    request: Request, settings: Train, sources: Sequence[Source]
) -> tuple[loading.Loaded, int]:
    """The model and the length of its windows. Both are checked before any text is tokenised."""
    positions = settings.positions
    if settings.model == loading.SCRATCH:
        positions = positions or settings.context
    elif not (positions or request.assets) and (settings.context or 0) > _USUAL_POSITIONS:
        _check_context(settings.context, _positions_on_hub(settings.model))
    _check_context(settings.context, positions)
    loaded = loading.for_training(
        settings.model,
        tokenizer=_tokenizer(settings, sources, request.assets),
        layers=settings.layers,
        heads=settings.heads,
        width=settings.width,
        positions=positions,
        dropout=settings.dropout,
        lora=settings.lora,
        trust_remote_code=settings.trust_remote_code,
        assets=request.assets,
        base_dtype=settings.base_dtype,
        by_shard=loading.loads_by_shard(request),
    )
    positions = loaded.model.positions
    _check_context(settings.context, positions)
    if settings.recompute:
        loaded.model.recompute = True
    usual = positions if settings.positions else defaults.usual_context(positions, request.device)
    return loaded, settings.context or usual


def _positions_on_hub(name: str) -> int | None:
    """What a model's config states, which spares a download of weights that would be refused."""
    if not hub.is_path(name := full_name(name)):
        with contextlib.suppress(OSError, ValueError):
            config = json.loads((hub.fetch(name, ["config.json"])[0] / "config.json").read_bytes())
            positions: int | None = config.get("n_positions", config.get("max_position_embeddings"))
            return positions
    return None


def _check_context(context: int | None, positions: int | None) -> None:
    if context and positions and context > positions:
        raise BadInput(
            f"A --context of {context:,} is longer than the model's {positions:,} positions. "
            f"Shorten it, or resize the model with --positions {context}."
        )


def _tokenizer(
    settings: Train, sources: Sequence[Source], assets: Mapping[str, bytes]
) -> Tokenizer | None:
    """None leaves the choice to the model, or to the assets of an earlier start."""
    name = settings.tokenizer
    if assets and (name is None or (name == CHAR and Vocabulary.read(assets).is_characters)):
        return None
    if name is None and settings.model == loading.SCRATCH:
        made_by = [file.notes.get("tokenizer") for source in sources for file in source.encoded]
        has_ids = any(kind(path) == "tokens" for source in sources for path in source.files)
        name = made_by[0] if made_by else DEFAULT_MODEL if has_ids else CHAR
    return None if name is None else named_tokenizer(name, sources)


def _evals(
    held: Mapping[str, Windows | Answers], shares: Mapping[str, float] | None, examples: int
) -> dict[str, sr.Eval]:
    """Each held-out set. With `shares` also `val`, their mixture, which picks the best weights."""
    sets: dict[str, Any] = dict(held)
    if shares:
        sets[VAL] = Mixture(list(held.values()), [shares[name] for name in held], examples)
    for name, windows in held.items():
        if examples < len(windows):
            console.say(
                f"Scoring {examples:,} of the {len(windows):,} windows of {name}; "
                "--eval-examples sets how many."
            )
    return {
        name: sr.Eval(
            windows,
            _loss,
            count=count_targets,
            collate=collate,
            examples=examples if examples < len(windows) else None,
        )
        for name, windows in sets.items()
    }

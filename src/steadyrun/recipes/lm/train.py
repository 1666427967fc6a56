"""`steadyrun train lm`: text or records and a model, made into a job."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import steadyrun as sr
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models import frozen
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.sampling import Sampling
from steadyrun.models.kernels import matmul
from steadyrun.recipes.job import Job, Request
from steadyrun.recipes.lm import defaults, loading
from steadyrun.recipes.lm.chat import defaults as record_defaults
from steadyrun.recipes.lm.chat import released
from steadyrun.recipes.lm.chat.batches import with_noise
from steadyrun.recipes.lm.chat.data import Data, Preview, fitting_context, with_context
from steadyrun.recipes.lm.chat.training import RecordTraining
from steadyrun.recipes.lm.samples import Sampler
from steadyrun.recipes.lm.settings import SCRATCH, Train, parse_shares
from steadyrun.recipes.lm.windows import Batch, Mixture, Windows, collate, count_targets
from steadyrun.text.corpus import VAL, Corpus, Sources
from steadyrun.text.records.sets import Records
from steadyrun.text.source import CHAR, Source, counted
from steadyrun.text.tokenizer import Tokenizer

_USUAL_POSITIONS = 1024  # few models have fewer

_Sets = Mapping[str, Windows | Records]


def prepare(request: Request, settings: Train) -> Job:
    sources = Sources.find(request.data, request.common.val, settings)
    sources.check_shares(given_shares := parse_shares(settings.share))
    data = Data.open(sources, settings, request.assets)
    settings, given = _before_weights(request, settings, data)
    loaded, context = _model(request, settings, given)
    records, context = _records(settings, data, loaded, context)
    _check_fit(settings, records)
    model, tokenizer, fraction = loaded.model, loaded.tokenizer, request.common.val_fraction
    corpus = Corpus.load(sources, tokenizer, fraction, records, by_place=data.decisions.is_released)
    carried = released.identity(request.identity, data, corpus, tokenizer, fraction)

    # One pass should see every token once, which only windows that stay in place do.
    recut = (request.chosen.get("epochs") or 2) > 1 if settings.recut is None else settings.recut
    train = _datasets(corpus.train, context, tokenizer, recut=recut)
    held = _datasets(corpus.held, context, tokenizer, recut=False)
    is_mixed = len(train) > 1 and bool(held) and not sources.val and not _has_pairs(records)
    scored = [len(each) for each in held.values()] * (2 if is_mixed else 1)  # alone, and mixed
    values = _defaults(request, settings, model, context, train, scored)
    values |= {"context": context, "recut": recut}
    if held and VAL not in held and not is_mixed:
        values["best"] = f"{next(iter(held))}/loss:min"

    layout = data.layout(tokenizer) if records else None
    on_records = _of_records(held) + _of_records(train)
    training = RecordTraining(request, settings, model, layout, on_records) if layout else None
    shares = corpus.shares(given_shares)
    if records and not given_shares:  # a step takes as many records as it would windows
        shares = {name: len(each) / sum(map(len, train.values())) for name, each in train.items()}
    tasks = {
        name: training.task(each, shares[name])
        if training and isinstance(each, Records)
        else _text_task(each, shares[name], settings.noise, tokenizer.vocab_size)
        for name, each in train.items()
    }
    sampler = Sampler(
        tokenizer,
        list(corpus.texts.values()),
        settings.sample_prompt,
        Sampling(tokens=values["sample_tokens"], samples=settings.samples),
        settings.sample_every or values["sample_every"],
        training.questions(on_records[0]) if training and _of_records(train) else None,
    )
    identity = {"context": context, "recut": recut, "noise": settings.noise, "share": given_shares}
    examples = values.get("eval_examples", 0)
    return Job(
        model=model,
        tasks=tasks if len(tasks) > 1 else next(iter(tasks.values())),
        evals=_evals(held, shares if is_mixed else None, examples, training),
        defaults=values,
        identity=loaded.identity | identity | (training.identity if training else {}) | carried,
        assets=loaded.assets | corpus.asset | data.decided(layout, records),
        hooks={
            "plan": functools.partial(_say_plan, train),
            **(training.hooks if training else {}),
            "sample": sr.reporting(sampler),
        },
        machine={
            "training kernel": matmul.training_kernel(),
            "fast bf16": defaults.has_fast_bf16(request.device),
        },
        freeze_names=loaded.freeze_names,
        save_frozen=loaded.save_frozen,
    )


def _datasets(
    parts: Mapping[str, Any], context: int, tokenizer: Tokenizer, *, recut: bool
) -> _Sets:
    return {
        name: part if isinstance(part, Records) else Windows(part, context, tokenizer, recut=recut)
        for name, part in parts.items()
    }


def _of_records(sets: _Sets) -> list[Records]:
    return [each for each in sets.values() if isinstance(each, Records)]


def _defaults(
    request: Request,
    settings: Train,
    model: LanguageModel,
    context: int,
    train: _Sets,
    scored: list[int],
) -> dict[str, Any]:
    if len(_of_records(train)) == len(train):
        return record_defaults.choose(request, settings, model, _of_records(train), scored)
    sizes = defaults.Sizes.of(model, context, sum(map(len, train.values())), scored)
    return defaults.choose(request, settings, sizes)


def _text_task(windows: Any, share: float, noise: float, vocab_size: int) -> sr.Task:
    loss = functools.partial(_loss, noise=noise, vocab_size=vocab_size)
    return sr.Task(windows, loss, count=count_targets, collate=collate, share=share, unit="tokens")


def _loss(model: LanguageModel, batch: Batch, noise: float = 0.0, vocab_size: int = 0) -> Tensor:
    tokens, targets = batch
    return model.loss(with_noise(tokens, noise, vocab_size), targets)


def _say_plan(train: _Sets, run: sr.Run, event: sr.events.Event) -> None:
    if not isinstance(event, sr.events.Start):
        return
    config, size = run.config, sum(map(len, train.values()))
    trained = sum(p.numel() for p in run.model.parameters() if p.requires_grad)
    total, batch = frozen.count_weights(run.model), config.batch_size or 1
    steps = math.ceil(config.epochs * size / batch) if config.epochs else config.steps
    length = "until it is stopped"
    if isinstance(steps, int):
        if run.step >= max(steps, 1):
            return
        epochs = f"{config.epochs or steps * batch / size:.3g}"
        length = f"for {epochs} epoch{'' if epochs == '1' else 's'}: {counted(steps, 'step')}"
    which = f"all {total:,}" if trained == total else f"{trained:,} of {total:,}"
    console.say(
        f"Training {which} parameters on {counted(size, _noun(*train.values()))}, "
        f"{length}, in batches of {batch:,}."
    )


def _noun(*sets: object) -> str:
    nouns = {{Records: "record", Windows: "window"}.get(type(each), "example") for each in sets}
    return nouns.pop() if len(nouns) == 1 else "example"


def _before_weights(
    request: Request, settings: Train, data: Data
) -> tuple[Train, Tokenizer | None]:
    """The settings that follow from the data, and the tokenizer unless it is the model's own.

    Records are read here for the first time, so that a bad one is refused at once.
    """
    _check_adapters(settings, request.assets)
    is_scratch = settings.model == SCRATCH
    is_long = (settings.context or 0) > _USUAL_POSITIONS
    preview = Preview(None, {})
    if data.of_records or (is_long and not request.assets):
        preview = Preview.of(settings.model, request.assets)
    positions = settings.positions or (settings.context if is_scratch else preview.positions)
    _check_context(settings.context, positions)
    name = data.tokenizer_name()
    given = data.characters() if name == CHAR else loading.load_tokenizer(name) if name else None
    tokenizer = given or preview.tokenizer
    if data.of_records and not tokenizer:
        with contextlib.suppress(BadInput):  # loading the model may find one, or says what is wrong
            tokenizer = loading.load_tokenizer(settings.model)
    if not (data.of_records and tokenizer):
        return settings, given

    records = data.records(data.layout(tokenizer), positions)
    if is_scratch and not positions:
        settings = dataclasses.replace(settings, context=fitting_context(records, None))
    if _has_pairs(records) and preview.has_dropout and settings.dropout is None:
        # With dropout the model would differ from its reference before it had learnt anything.
        settings = dataclasses.replace(settings, dropout=0.0)
    return settings, given


def _records(
    settings: Train, data: Data, loaded: loading.Loaded, text_context: int
) -> tuple[dict[Source, Records], int]:
    """The records as the model's own tokenizer reads them, and the context of the run."""
    if not data.of_records:
        return {}, text_context
    positions, tokenizer = loaded.model.positions, loaded.tokenizer
    records = data.records(data.layout(tokenizer), positions)
    least = text_context if len(records) < len(data.sources.all) else 0
    context = settings.context or max(fitting_context(records, positions), least)
    return with_context(records, context, tokenizer), context


def _has_pairs(records: Mapping[Source, Records]) -> bool:
    return any(each.is_pairs for each in records.values())


def _check_fit(settings: Train, records: Mapping[Source, Records]) -> None:
    """Refuse or name the flags that are for another kind of data."""
    if settings.beta and not _has_pairs(records):
        raise BadInput("--beta is for preference pairs, and the data has none. Leave it out.")
    if settings.noise and _has_pairs(records):
        raise BadInput("--noise would part the model from its reference. Leave it out.")
    if settings.chat_template != "auto" and not any(each.template for each in records.values()):
        console.warn(
            "The data holds no chats, so --chat-template is not used. To read two columns as a "
            "chat, name them with --prompt-column and --answer-column."
        )


def _check_adapters(settings: Train, assets: Mapping[str, bytes]) -> None:
    if (settings.lora_alpha or settings.lora_targets) and not settings.lora:
        raise BadInput("--lora-alpha and --lora-targets go with --lora RANK. Add it.")
    if assets and (origin := loading.Origin.read(assets)).lora and settings.lora == origin.lora:
        usual = 2 * origin.lora
        was = origin.lora_alpha or usual, list(origin.lora_targets)
        if was != (settings.lora_alpha or usual, settings.adapted_layers):
            raise BadInput(
                f"This run's adapters have an alpha of {was[0]:g}, and are on "
                f"{','.join(was[1]) or 'every matrix'}, which cannot change. Leave out "
                "--lora-alpha and --lora-targets, or name another folder for a new run."
            )


def _model(
    request: Request, settings: Train, tokenizer: Tokenizer | None
) -> tuple[loading.Loaded, int]:
    """The model and the length of its windows of text."""
    positions = settings.positions
    if settings.model == SCRATCH:
        positions = positions or settings.context
    loaded = loading.for_training(
        settings.model,
        tokenizer=tokenizer,
        layers=settings.layers,
        heads=settings.heads,
        width=settings.width,
        positions=positions,
        dropout=settings.dropout,
        lora=settings.lora,
        lora_alpha=settings.lora_alpha,
        lora_targets=settings.adapted_layers,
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


def _check_context(context: int | None, positions: int | None) -> None:
    if context and positions and context > positions:
        raise BadInput(
            f"A --context of {context:,} is longer than the model's {positions:,} positions. "
            f"Shorten it, or resize the model with --positions {context}."
        )


def _evals(
    held: _Sets, shares: Mapping[str, float] | None, examples: int, training: RecordTraining | None
) -> dict[str, sr.Eval]:
    """Each held-out set. With `shares` also `val`, their mixture, which picks the best weights."""
    evals = {}
    for name, each in held.items():
        evals[name] = training.eval(each) if training and isinstance(each, Records) else _eval(each)
        if examples < len(each):
            evals[name] = dataclasses.replace(evals[name], examples=examples)
            console.say(
                f"Scoring {examples:,} of the {counted(len(each), _noun(each))} of {name}; "
                "--eval-examples sets how many."
            )
    if shares:
        mixture = Mixture(list(held.values()), [shares[name] for name in held], examples)
        evals[VAL] = training.mixture(mixture) if training else _eval(mixture)
        if examples < len(mixture):
            evals[VAL] = dataclasses.replace(evals[VAL], examples=examples)
    return evals


def _eval(windows: Any) -> sr.Eval:
    return sr.Eval(windows, _loss, count=count_targets, collate=collate)

"""Score a language model on text: loss, perplexity and bits per byte."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

import steadyrun as sr
from steadyrun.base.console import say
from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.native.layers import quantize
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.recipes.job import Scoring, Target
from steadyrun.recipes.lm.chat.data import inherited_columns
from steadyrun.recipes.lm.chat.scoring import scoring as record_scoring
from steadyrun.recipes.lm.last_word import last_word_loss, last_word_window, read_passages
from steadyrun.recipes.lm.loading import load
from steadyrun.recipes.lm.prediction import TOKENS_AT_ONCE, Amounts, predict
from steadyrun.recipes.lm.settings import LONGEST_USUAL_CONTEXT, Score
from steadyrun.recipes.lm.windows import Batch, Example, Opening, collate, count_targets
from steadyrun.text.records.source import RecordSource
from steadyrun.text.source import Source, counted
from steadyrun.text.token_file import TokenFile
from steadyrun.text.tokenizer import Tokenizer

_BLOCK = 1 << 20  # tokens decoded at once


@dataclass(frozen=True)
class ScoringWindows:
    """Every token after the first, predicted once. Where windows overlap, the later only reads."""

    tokens: TokenFile
    context: int
    stride: int
    opening: Opening

    def __len__(self) -> int:
        return 1 + math.ceil(max(0, len(self.tokens) - 1 - self.context) / self.stride)

    def __getitem__(self, index: int) -> Example:
        start = index * self.stride
        ids = self.tokens.ids[start : start + self.context + 1].astype(np.int64)
        targets = ids[1:].copy()
        if index:
            targets[: self.context - self.stride] = IGNORED
        return self.opening.before(ids[:-1], targets)


def scoring(target: Target, data: tuple[str, ...], settings: Score) -> Scoring:
    source = Source.find(data, settings)
    settings = inherited_columns(target, source.files, settings)
    records = None if settings.last_word else RecordSource.of(source, settings)
    if not records and (settings.generate or settings.names_columns):
        raise BadInput(
            f"{source.label} holds no prompts with answers. Leave out --generate, "
            "--prompt-column and --answer-column, or give a table of records."
        )
    loaded = load(
        target,
        trust_remote_code=settings.trust_remote_code,
        merge=bool(settings.quantize),
        base_dtype="fp32" if settings.quantize else settings.base_dtype,
    )
    model = loaded.model
    context = settings.context or min(model.positions, LONGEST_USUAL_CONTEXT)
    if context > model.positions:
        raise BadInput(
            f"--context {context} is longer than the {model.positions} positions of "
            f"{target.name}. Use {model.positions} or less."
        )
    if records:
        made = record_scoring(target, loaded, records, settings)
    else:
        plan = _last_words if settings.last_word else _all_tokens
        evaluation, amounts = plan(source, loaded.tokenizer, context, settings)
        made = Scoring(model, evaluation, amounts.present)
    if settings.quantize:
        quantize(model)
        model.register_forward_pre_hook(_refuse_other_devices)
    return made


def _all_tokens(
    source: Source, tokenizer: Tokenizer, context: int, settings: Score
) -> tuple[sr.Eval, Amounts]:
    stride = settings.stride or context
    if stride > context:
        raise BadInput(f"--stride {stride} would skip tokens. Use the context, {context}, or less.")
    tokens = source.tokens(tokenizer)
    opening = Opening.of(tokenizer, context)
    amounts = _measure(tokens, tokenizer, opening)
    if not amounts.tokens:
        raise BadInput(f"{source.label} has no token to predict after its first. Give more text.")
    say(f"{source.describe(tokens)}; windows of {context:,}, {stride:,} apart")
    length = context - len(opening.ids)
    windows = ScoringWindows(tokens, length, min(stride, length), opening)
    size = max(1, TOKENS_AT_ONCE // context)
    spec = sr.Eval(windows, _token_loss, count=count_targets, collate=collate, batch_size=size)
    return spec, amounts


def _last_words(
    source: Source, tokenizer: Tokenizer, context: int, settings: Score
) -> tuple[sr.Eval, Amounts]:
    passages = read_passages(source.files, settings)
    made = [last_word_window(where, text, tokenizer, context) for where, text in passages]
    if not made:
        raise BadInput(f"{source.label} holds no passage. Name a file with text in it.")
    say(f"{source.label}: {counted(len(made), 'passage')}")
    # Neighbours of one length need little padding.
    windows = sorted((window for window, _ in made), key=lambda window: -len(window[0]))
    tokens = sum(int((targets != IGNORED).sum()) for _, targets in windows)
    size = max(1, TOKENS_AT_ONCE // len(windows[0][0]))
    return (
        sr.Eval(windows, last_word_loss, count=_rows, collate=collate, batch_size=size),
        Amounts(len(windows), tokens, sum(length for _, length in made)),
    )


def _measure(file: TokenFile, tokenizer: Tokenizer, opening: Opening) -> Amounts:
    """The tokens that are predicted, and the bytes of their text. An end of text has none."""

    def length(ids: Any) -> int:
        return len(tokenizer.decode(ids[ids != tokenizer.end_id].tolist()).encode())

    tokens = size = 0
    for start in range(1, len(file), _BLOCK):
        trained = ~np.isin(file.ids[start : start + _BLOCK], opening.unpredicted)
        edges = start + np.flatnonzero(np.diff(trained, prepend=False, append=False))
        for first, end in edges.reshape(-1, 2).tolist():
            tokens += end - first
            # The token before decides the spacing, and may begin the first character.
            size += length(file.ids[first - 1 : end]) - length(file.ids[first - 1 : first])
    return Amounts(tokens, tokens, size)


def _token_loss(model: LanguageModel, batch: Batch) -> Tensor:
    nats, _ = predict(model, batch)
    return nats.sum() / (batch[1] != IGNORED).sum().clamp(min=1)


def _rows(batch: Batch) -> int:
    return len(batch[0])


def _refuse_other_devices(_model: object, inputs: tuple[Tensor, ...]) -> None:
    if not inputs[0].is_cpu:
        raise BadInput("--quantize int8 runs on the CPU. Add --device cpu.")

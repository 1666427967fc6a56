"""A run's first examples, as tokens. It reads no weights."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrun.base import console
from steadyrun.recipes.lm.chat.data import Data, Preview, fitting_context, with_context
from steadyrun.recipes.lm.settings import SCRATCH
from steadyrun.text.records.encoding import Marked
from steadyrun.text.records.sets import Records
from steadyrun.text.source import CHAR, Source
from steadyrun.text.token_file import TokenFile
from steadyrun.text.tokenizer import Tokenizer

_TEXT_SHOWN = 256  # tokens of a document, unless there is a --context

Shown = list[tuple[str, Marked]]  # the sequences of an example, under their names


@dataclass(frozen=True)
class Inspection:
    tokenizer: Tokenizer
    examples: list[Shown]
    records: int
    too_long: int
    unused: list[str]

    def as_json(self) -> dict[str, Any]:
        counts = {"records": self.records, "too_long": self.too_long, "unused": self.unused}
        return {"examples": list(map(_as_json, self.examples)), **counts}


def inspect(data: Data, count: int) -> Inspection:
    settings, name = data.settings, data.tokenizer_name()
    preview = Preview.of(settings.model, data.assets)
    if name == CHAR:
        tokenizer = data.characters()
    else:
        found = Preview.of(name, {}) if name else preview
        tokenizer = found.tokenizer or _converted_tokenizer(name or settings.model)
    positions = settings.positions or (None if settings.model == SCRATCH else preview.positions)

    records = dict[Source, Records]()
    if data.of_records:
        records = data.records(data.layout(tokenizer), positions)
        context = settings.context or fitting_context(records, positions)
        records = with_context(records, context, tokenizer)
    examples, total = list[Shown](), 0
    for source in data.sources.train.values():
        if each := records.get(source):
            console.say(each.describe())
            each.warn()
            shown, total = _records(each), total + len(each)
        else:
            file = source.tokens(tokenizer)
            console.say(source.describe(file))
            shown, total = _documents(file, settings.context or _TEXT_SHOWN), total + len(file.ends)
        examples += itertools.islice(shown, count - len(examples))
    trained = [each for source, each in records.items() if source in data.sources.train.values()]
    unused = dict.fromkeys(name for each in trained for name in each.account.unused)
    return Inspection(tokenizer, examples, total, sum(each.too_long for each in trained), [*unused])


def _converted_tokenizer(name: str) -> Tokenizer:
    """The slow way, which imports torch."""
    from steadyrun.recipes.lm.loading import load_tokenizer

    return load_tokenizer(name)


def _records(records: Records) -> Iterator[Shown]:
    for index in range(len(records)):
        *others, last = records[index].sequences
        if records.is_pairs:
            yield [("chosen", others[0]), ("rejected", last)]
        else:
            yield [*(("earlier", sequence) for sequence in others), ("", last)]


def _documents(file: TokenFile, length: int) -> Iterator[Shown]:
    for start, stop in itertools.pairwise(itertools.chain([0], file.ends)):
        ids = file.ids[start : min(stop, start + length)].astype(np.int64)
        yield [("", Marked(ids, np.arange(len(ids)) > 0))]


def _as_json(example: Shown) -> dict[str, Any]:
    """`earlier` has the answers that a template rewrites later, each as the model first saw it."""
    whole: dict[str, Any] = {}
    for name, (ids, trained) in example:
        sequence = {"ids": ids.tolist(), "trained": trained.tolist()}
        if name == "earlier":
            whole.setdefault(name, []).append(sequence)
        else:
            whole |= {name: sequence} if name else sequence
    return whole

"""The named corpora of a run: what is trained on, in what shares, and what is scored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from steadyrun.base import console
from steadyrun.errors import BadInput, unknown
from steadyrun.readers import Reading
from steadyrun.text import holdout
from steadyrun.text.holdout import Text
from steadyrun.text.records.decisions import CORPUS
from steadyrun.text.records.sets import Records
from steadyrun.text.source import Source, counted, named_sources
from steadyrun.text.token_file import TokenFile
from steadyrun.text.tokenizer import Tokenizer

VAL = "val"

_UNNAMED = "text"
_TINY = 2000  # tokens


@dataclass(frozen=True)
class Sources:
    train: dict[str, Source]
    val: dict[str, Source]

    @classmethod
    def find(cls, data: Sequence[str], val: Sequence[str], options: Reading) -> Self:
        train = named_sources(data, _UNNAMED, options)
        if not train:
            raise BadInput("No data was given. Name a file, a folder or a pattern.")
        if len(train) > 1 and VAL in train:
            raise BadInput("A corpus to train on cannot be named val. Give held-out data as --val.")
        return cls(train, named_sources(val, VAL, options))

    @property
    def all(self) -> list[Source]:
        return [*self.train.values(), *self.val.values()]

    def check_shares(self, shares: Mapping[str, float]) -> None:
        if shares and len(self.train) == 1:
            raise BadInput("--share weighs several corpora. Give each of them as NAME=PATH.")
        for name in shares.keys() - self.train.keys():
            raise unknown("corpus in --share", name, self.train)


@dataclass(frozen=True)
class Corpus:
    train: dict[str, Text | Records]
    held: dict[str, Text | Records]  # by the name of the set that scores it

    @classmethod
    def load(
        cls,
        sources: Sources,
        tokenizer: Tokenizer,
        fraction: float | None,
        records: Mapping[Source, Records] | None = None,
        *,
        by_place: bool = False,
    ) -> Self:
        """Tokenise and part the sources, saying in a line for each what was found.

        `records` has those sources that are not text. `by_place` is as for `Records.split`.
        """
        records = records or {}
        train, held = dict[str, Text | Records](), dict[str, Text | Records]()
        fraction = 0 if sources.val else fraction
        for name, source in sources.train.items():
            part: Text | Records | None
            if whole := records.get(source):
                train[name], part = whole.split(fraction, by_place=by_place)
                words = counted(len(part), "record") if part else "nothing"
                console.say(f"{whole.describe()}; held out: {words}")
                whole.warn()
            else:
                train[name], part = _split_text(source, tokenizer, fraction)
            if part:
                held[name if len(sources.train) > 1 else VAL] = part
            elif fraction != 0:
                console.warn(f"{source.label} is too small to hold any out. Use --val to score.")
        for name, source in sources.val.items():
            if whole := records.get(source):
                held[name] = whole if by_place else whole.shuffled()
                console.say(f"{whole.describe()}; all held out, as {name}")
                whole.warn()
            else:
                tokens = _tokens(source, tokenizer)
                held[name] = Text.whole(tokens)
                console.say(f"{source.describe(tokens)}; all held out, as {name}")
        return cls(train, held)

    @property
    def texts(self) -> dict[str, Text]:
        """What is trained on, with records end to end."""
        return {k: v.text if isinstance(v, Records) else v for k, v in self.train.items()}

    @property
    def tokens(self) -> int:
        return sum(map(len, self.texts.values()))

    @property
    def asset(self) -> dict[str, bytes]:
        fingerprints = {name: text.fingerprint for name, text in self.texts.items()}
        return {CORPUS: json.dumps(fingerprints).encode()}

    def shares(self, given: Mapping[str, float]) -> dict[str, float]:
        """By size if none is given. Otherwise a corpus with none weighs 1."""
        if given:
            return {name: given.get(name, 1.0) for name in self.train}
        return {name: len(text) / self.tokens for name, text in self.texts.items()}


def _split_text(
    source: Source, tokenizer: Tokenizer, fraction: float | None
) -> tuple[Text, Text | None]:
    tokens = _tokens(source, tokenizer)
    split = holdout.split(tokens, fraction)
    console.say(f"{source.describe(tokens)}; held out: {split.words}")
    if len(tokens) < _TINY:
        console.warn(
            f"{source.label} is tiny, with only {len(tokens):,} tokens. "
            "The model will learn it by heart; more text would help."
        )
    if split.held and split.is_tail and holdout.is_licence(split.held, tokenizer):
        console.warn(
            f"The held-out tail of {source.label} is licence boilerplate, so its score "
            "says little. Cut the licence off the book, or name other text with --val."
        )
    return split.train, split.held


def _tokens(source: Source, tokenizer: Tokenizer) -> TokenFile:
    tokens = source.tokens(tokenizer)
    if len(tokens) < 2:
        raise BadInput(
            f"{source.label} is too short: it holds {counted(len(tokens), 'token')}, and a model "
            "predicts each token from those before it. Give it more text."
        )
    return tokens

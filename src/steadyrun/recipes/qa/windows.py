"""Cut a passage into overlapping windows of tokens, each with the question. No torch."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from steadyrun.errors import BadInput
from steadyrun.recipes.qa.questions import Question

Numbers = NDArray[np.int32]

NO_ANSWER = (0, 0)  # as in BERT, the first token stands for "not in this window"
_QUESTION_TOKENS = 64  # a longer question is cut, to leave room for the passage
_QUESTION, _PASSAGE = 0, 1


@dataclass(frozen=True)
class Window:
    tokens: Numbers
    types: NDArray[np.int8]
    first: int  # the position of the passage's first token
    characters: Numbers  # [passage tokens, 2]: where each starts and ends in the passage
    span: tuple[int, int]  # the positions of the answer's first and last token, or NO_ANSWER


class Cutter:
    """Tokenises a passage once for all its questions, where a tokenizer would for each."""

    def __init__(self, tokenizer: Any, window: int, overlap: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._layout = _layout(self._tokenizer)
        self._overlap = overlap
        self._room = window - sum(part is None for part, _, _ in self._layout)
        self._question_tokens = min(_QUESTION_TOKENS, self._room // 2)
        if overlap >= (least := self._room - self._question_tokens):
            raise BadInput(
                f"A window of {window} tokens may hold only {least} of the passage, "
                f"so the overlap cannot be {overlap}. Lower --overlap, or raise --window."
            )
        self._latest = "", *self._encode("")

    def is_long(self, question: Question) -> bool:
        """Whether the end of the question finds no room in a window."""
        return len(self._encode(question.text)[0]) > self._question_tokens

    def cut(self, question: Question) -> list[Window]:
        """At least one window; together they cover the passage."""
        if question.passage != self._latest[0]:
            self._latest = question.passage, *self._encode(question.passage)
        _, passage, characters = self._latest
        asked = self._encode(question.text)[0][: self._question_tokens]
        answer = _answer_tokens(question, characters)
        room = self._room - len(asked)

        windows = []
        for start in range(0, max(len(passage) - self._overlap, 1), room - self._overlap):
            stop = start + room
            tokens, types, first = self._join(asked, passage[start:stop])
            span = NO_ANSWER
            if answer and start <= answer[0] and answer[1] < stop:
                span = answer[0] - start + first, answer[1] - start + first
            windows.append(Window(tokens, types, first, characters[start:stop], span))
        return windows

    def _encode(self, text: str) -> tuple[Numbers, Numbers]:
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        return np.array(encoded.ids, np.int32), np.array(encoded.offsets, np.int32).reshape(-1, 2)

    def _join(self, asked: Numbers, passage: Numbers) -> tuple[Numbers, NDArray[np.int8], int]:
        parts, kinds, tokens = zip(*self._layout, strict=True)
        texts = {_QUESTION: asked, _PASSAGE: passage}
        pieces = [texts.get(part, [token]) for part, token in zip(parts, tokens, strict=True)]
        lengths = [len(piece) for piece in pieces]
        types = np.repeat(np.array(kinds, np.int8), lengths)
        return np.concatenate(pieces, dtype=np.int32), types, sum(lengths[: parts.index(_PASSAGE)])


def _layout(tokenizer: Tokenizer) -> list[tuple[int | None, int, int]]:
    """How the model wants a pair: (part, type, token) for each text and each special token."""
    pair = tokenizer.encode("a", "b")
    entries = zip(pair.sequence_ids, pair.type_ids, pair.ids, strict=True)
    layout: list[tuple[int | None, int, int]] = []
    for part, run in itertools.groupby(entries, key=lambda entry: entry[0]):
        layout += itertools.islice(run, None if part is None else 1)
    return layout


def _answer_tokens(question: Question, characters: Numbers) -> tuple[int, int] | None:
    if (found := question.locate()) is None:
        return None
    (inside,) = np.nonzero((characters[:, 1] > found[0]) & (characters[:, 0] < found[1]))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None

"""One example, and the spellings of its label. Imports no torch."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

FASTTEXT = "__label__"
LABEL_NAMES = (
    *("label", "labels", "target", "class", "category"),
    *("sentiment", "polarity", "intent", "topic", "y", "gold_label"),
)

_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")
_MOST = 0.9  # of a sample; the rest may be broken rows, which are reported as such


@dataclass(frozen=True, slots=True)
class Example:
    where: str  # file:line
    text: str
    label: str = ""  # empty if there is none
    id: str | None = None
    pair: str | None = None  # the second text, if the class is that of two

    @property
    def whole(self) -> str:
        return self.text if self.pair is None else f"{self.text} {self.pair}".strip()


def label_key(label: str) -> str:
    """What all spellings of a label have in common."""
    return " ".join(tidy(unicodedata.normalize("NFKC", label)).casefold().split())


def tidy(label: str) -> str:
    """pandas writes 1 as 1.0, NumPy as 1.0e+00, and fastText as __label__1."""
    label = label.strip().removeprefix(FASTTEXT)
    if _SCIENTIFIC.fullmatch(label):
        label = str(float(label))
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(label)) else label


def mostly(test: Callable[[str], object], items: Sequence[str]) -> bool:
    return sum(bool(test(item)) for item in items) >= _MOST * len(items) > 0


def are_known(words: Sequence[str], known: Collection[str]) -> bool:
    """Whether these words are labels with the keys `known`, or are marked as labels."""
    return mostly(lambda word: word.startswith(FASTTEXT) or label_key(word) in known, words)

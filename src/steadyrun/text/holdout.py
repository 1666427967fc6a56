"""Part a corpus into what is trained on and what is held out. The seed plays no part in it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import numpy.typing as npt

from steadyrun.base import files, seeds
from steadyrun.text.token_file import Offsets, TokenFile
from steadyrun.text.tokenizer import Tokenizer

_USUAL_FRACTION = 0.05
_USUAL_MOST = 1_000_000  # tokens; more would only be lost to training
_USUAL_FEWEST = 8  # a score over fewer tokens says nothing
_MANY_DOCUMENTS = 100
_TOLERANCE = 3  # whole documents will do if they are within this factor of the wanted size

_LICENCE = re.compile(
    r"gutenberg|licen[sc]e|copyright|trademark|warrant(y|ies)|liability|donat(e|ion)|refund",
    re.IGNORECASE,
)
_LONGEST_LICENCE = 50_000  # tokens
_PAGE = 1000  # characters


@dataclass(frozen=True, eq=False)
class Text:
    """Ranges of a token file, read as one text."""

    file: TokenFile
    starts: Offsets
    stops: Offsets

    @classmethod
    def whole(cls, file: TokenFile) -> Self:
        return cls(file, np.array([0]), np.array([len(file)]))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @property
    def fingerprint(self) -> str:
        ranges = np.concatenate([self.starts, self.stops]).astype("<i8")
        return files.checksum(self.file.fingerprint.encode() + ranges.tobytes())

    def ids(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        return np.concatenate([self.file.ids[a:b] for a, b in self._ranges(start, stop)], dtype=int)

    def rest(self) -> "Text":
        """All of the file but this text."""
        starts, stops = np.append(0, self.stops), np.append(self.starts, len(self.file))
        return Text(self.file, starts[starts < stops], stops[starts < stops])

    @cached_property
    def _offsets(self) -> Offsets:
        return np.append(0, np.cumsum(self.stops - self.starts))

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        first = int(self._offsets.searchsorted(start, "right")) - 1
        for index in range(first, len(self.starts)):
            if (offset := self._offsets[index]) >= stop:
                break
            shift = self.starts[index] - offset
            yield max(start, offset) + shift, min(stop + shift, self.stops[index])


@dataclass(frozen=True)
class Split:
    train: Text
    held: Text | None
    words: str  # what is held out
    is_tail: bool = False


def split(file: TokenFile, fraction: float | None) -> Split:
    """Hold out `fraction` of the tokens: whole documents where they allow it, else tails."""
    nothing = Split(Text.whole(file), None, "nothing")
    fewest = 2 if fraction else _USUAL_FEWEST
    if fraction is None:
        fraction = min(_USUAL_FRACTION, _USUAL_MOST / max(1, len(file)))
    if fraction == 0:
        return nothing
    count = len(file.ends)
    held = _documents(file, fraction) if count > 1 else None
    if held is not None and (
        count >= _MANY_DOCUMENTS
        or len(file.prompts)
        or 1 / _TOLERANCE <= len(held) / (fraction * len(file)) <= _TOLERANCE
    ):
        is_tail, words = False, f"{len(held.starts):,} of the documents"
    elif len(file.prompts):
        return nothing  # an answer is not parted from its prompt
    else:
        held, is_tail = _tails(file, fraction), True
        words = f"the last {fraction * 100:.3g}%" + (" of each document" if count > 1 else "")
    train = held.rest()
    if len(held) < fewest or len(train) < 2:
        return nothing
    return Split(train, held, f"{words} ({len(held):,} tokens)", is_tail)


def is_licence(text: Text, tokenizer: Tokenizer) -> bool:
    """Whether most of `text` reads like the terms at the end of a free book."""
    if len(text) > _LONGEST_LICENCE:
        return False
    words = tokenizer.decode(text.ids(0, len(text)).tolist())
    edges = [*range(0, max(1, len(words) - _PAGE // 2), _PAGE), len(words)]
    legal = [bool(_LICENCE.search(words, a, b)) for a, b in itertools.pairwise(edges)]
    return sum(legal) >= 0.75 * len(legal) and len(_LICENCE.findall(words)) >= 3


def _documents(file: TokenFile, fraction: float) -> Text:
    """One from each of equal runs of documents, so that every part of the corpus has its share."""
    count = len(file.ends)
    wanted = min(max(1, round(fraction * count)), count - 1)
    edges = (run * count // wanted for run in range(wanted + 1))
    chosen = np.fromiter(
        (a + seeds.key("held out", a) % (b - a) for a, b in itertools.pairwise(edges)), np.int64
    )
    return Text(file, np.where(chosen > 0, file.ends[chosen - 1], 0), file.ends[chosen])


def _tails(file: TokenFile, fraction: float) -> Text:
    starts = np.append(0, file.ends[:-1])
    kept = ((file.ends - starts) * (1 - fraction) + 1e-6).astype(np.int64)
    return Text(file, starts + kept, np.array(file.ends))

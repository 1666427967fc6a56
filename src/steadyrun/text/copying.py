"""Did the model just memorise? Find the longest span of a sample that is in the training text."""

import bisect
import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from steadyrun.base.settings import pick
from steadyrun.errors import Error
from steadyrun.store.folder import read_assets, read_settings
from steadyrun.text import holdout
from steadyrun.text.corpus import Sources
from steadyrun.text.holdout import Text
from steadyrun.text.records.decisions import CORPUS, Decisions
from steadyrun.text.records.settings import RecordReading
from steadyrun.text.records.source import RecordSource
from steadyrun.text.tokenizer import Tokenizer

Hashes = npt.NDArray[np.uint64]

_CHUNK = 1 << 16  # tokens at a time, which stay in the processor's cache
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64
_SIEVE_BITS = 18


@dataclass(frozen=True)
class Copied:
    tokens: int
    text: str


def longest_copied(run_folder: Path, tokenizer: Tokenizer, text: str) -> Copied | None:
    """None if the text that the run trained on is gone or changed."""
    corpus = _training_text(Path(run_folder), tokenizer)
    return None if corpus is None else find_copied(corpus, tokenizer, text)


def find_copied(
    corpus: Iterable[Text],
    tokenizer: Tokenizer,
    text: str,
    give_up: Callable[[], bool] = lambda: False,
) -> Copied | None:
    """One pass over `corpus`. None if `give_up` cut it short."""
    ids = tokenizer.encode(text)
    sample = _Spans(ids)
    best: list[int] = []
    for part in corpus:
        for start in range(0, len(part), _CHUNK):
            if give_up():
                return None
            if len(best) < len(ids):
                chunk = part.ids(start, start + _CHUNK + len(ids))
                best = chunk[_longest_shared(_Spans(chunk), sample, len(best) + 1)].tolist() or best
                part.file.forget_pages()
    return Copied(len(best), tokenizer.decode(best))


class _Spans:
    """Gives a polynomial hash of any span of `ids` in constant time."""

    def __init__(self, ids: Sequence[int] | npt.NDArray[np.int64]) -> None:
        self.length = len(ids)
        size = 1 << self.length.bit_length()
        self._inverses: Hashes = _powers(pow(_BASE, -1, 2**64), size)
        terms = (np.asarray(ids, np.uint64) + np.uint64(1)) * _powers(_BASE, size)[1 : len(ids) + 1]
        self._sums: Hashes = np.append(np.uint64(0), terms.cumsum())

    def all(self, length: int) -> Hashes:
        differences = self._sums[length:] - self._sums[:-length]
        return differences * self._inverses[: len(differences)]

    def at(self, starts: npt.NDArray[np.intp], length: int) -> Hashes:
        return (self._sums[starts + length] - self._sums[starts]) * self._inverses[starts]


def _longest_shared(chunk: _Spans, sample: _Spans, shortest: int) -> slice:
    """The longest span of `chunk` that `sample` has, or an empty one if it is below `shortest`."""
    shift = np.uint64(64 - _SIEVE_BITS)
    sieve = np.zeros(1 << _SIEVE_BITS, bool)
    sieve[sample.all(shortest) >> shift] = True
    candidates = np.flatnonzero(sieve[(chunk.all(shortest) >> shift).view(np.int64)])

    def shared(length: int) -> npt.NDArray[np.intp]:
        starts = candidates[candidates + length <= chunk.length]
        return starts[np.isin(chunk.at(starts, length), sample.all(length))]

    if not len(candidates := shared(shortest)):
        return slice(0)
    longer = range(shortest + 1, sample.length + 1)
    length = shortest + bisect.bisect(longer, False, key=lambda length: not len(shared(length)))
    start = shared(length)[0]
    return slice(start, start + length)


@functools.lru_cache(maxsize=8)
def _powers(base: int, count: int) -> Hashes:
    return np.append(np.uint64(1), np.full(count, base, np.uint64).cumprod())


@functools.lru_cache(maxsize=1)  # `generate` asks once for each sample
def _training_text(run: Path, tokenizer: Tokenizer) -> list[Text] | None:
    with contextlib.suppress(Error, KeyError):
        settings, assets = read_settings(run), read_assets(run)
        wanted, decisions = json.loads(assets[CORPUS]), Decisions.read(assets)
        options = pick(RecordReading, settings)
        fraction = 0 if settings.get("val") else settings.get("val_fraction")
        texts = []
        for source in Sources.find(settings["data"], (), options).train.values():
            if of_records := RecordSource.of(source, options):
                layout = decisions.layout(options.chat_template, tokenizer)
                records = of_records.records(layout, settings.get("context"))
                texts.append(records.split(fraction, by_place=decisions.is_released)[0].text)
            else:
                texts.append(holdout.split(source.tokens(tokenizer), fraction).train)
        if sorted(text.fingerprint for text in texts) == sorted(wanted.values()):
            return texts
    return None

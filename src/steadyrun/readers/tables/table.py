"""Rows with named cells, whatever the format, and the choice among their columns."""

import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers import limits

T = TypeVar("T")

TEXT_NAMES = (
    *("text", "content", "body", "sentence", "review", "document", "article", "passage"),
    *("paragraph", "line", "message", "comment", "tweet", "story", "lyrics", "poem"),
)

# Scripts that are written without spaces count by the pair of characters.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|(?<!\S)\W?[^\W\d_]")


@dataclass(slots=True)  # a frozen one takes three times as long to make
class Row:
    """`cells` has every column of the table: text from CSV, any value from other formats."""

    path: Path
    line: int  # where the row starts; in Parquet, Arrow and JSON lists, its number
    cells: Mapping[str, Any]

    @property
    def where(self) -> str:
        return f"{self.path!s}:{self.line}"  # quicker than formatting the path


@dataclass(frozen=True)
class Table:
    """A file of rows. Each iteration reads it again."""

    path: Path
    columns: tuple[str, ...]  # "1", "2", ... without a header
    has_header: bool
    description: str
    rows: Callable[[], Iterator[Row]]
    # How many rows were left out, by reason. It is complete once the rows have been read.
    left_out: Counter[str] = field(default_factory=Counter)

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    @cached_property
    def sample(self) -> list[Row]:
        """The first rows."""
        return take_sample(self, lambda row: len(str(row.cells)))

    def find(self, usual: Sequence[str]) -> str | None:
        """The column with the first of these names, in any letter case."""
        for name in usual:
            if name in self.columns:
                return name
            for column in self.columns:
                if plain_name(column) == plain_name(name):
                    return column
        return None

    def column(self, wanted: str | None, *, usual: Sequence[str], flag: str) -> str:
        """The column `wanted`, by name or by number from 1, else one with a usual name."""
        if found := self.find(usual if wanted is None else [wanted]):
            return found
        if wanted is None:
            raise self._unsettled("cannot tell which column to use", flag)
        if re.fullmatch(r"\d{1,9}", wanted) and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        raise self._unsettled(f"there is no column {wanted!r}", flag)

    def text_column(
        self, wanted: str | None, *, flag: str = "--text-column", besides: Iterable[str | None] = ()
    ) -> str:
        """As `column`; else the only one, besides those named, that can be the text."""
        if wanted is not None:
            return self.column(wanted, usual=(), flag=flag)
        taken = set(besides)
        words = {name: self._words(name) for name in self.columns if name not in taken}
        if (text := self.find(["text"])) in words:
            return text
        worded = [name for name in words if words[name]]
        prose = [name for name in worded if words[name] >= 3]
        usual = [name for name in prose or worded if plain_name(name) in TEXT_NAMES]
        # Where nothing reads as prose, the text may be missing, or lie deeper in the record.
        unknown = [name for name in words if not self._holds_scalars(name)]
        candidates = usual or prose or worded + unknown or list(words)
        if len(candidates) != 1:
            raise self._unsettled("cannot tell which column holds the text", flag)
        if not worded and not unknown and len(self.columns) > 1:
            console.warn(
                f"{self.path}: the text is taken from {candidates[0]!r}, which holds no words."
            )
        return candidates[0]

    def prose(self, besides: Collection[str | None]) -> list[str]:
        """The columns whose cells run to several words."""
        return [name for name in self.columns if name not in besides and self._words(name) >= 3]

    def unused(self, *used: str | None) -> str:
        """The end of a description, which names the other columns."""
        others = [name for name in self.columns if name not in used]
        return f", not used: {listed(others)}" if others else ""

    def _words(self, column: str) -> float:
        """How many words the column's cells start with, on average."""
        cells = (row.cells[column] for row in self.sample)
        counts = [count_words(cell) for cell in cells if isinstance(cell, str) and cell]
        return statistics.fmean(counts) if counts else 0

    def _holds_scalars(self, column: str) -> bool:
        cells = (row.cells[column] for row in self.sample)
        return any(cell not in (None, "") and not isinstance(cell, list | dict) for cell in cells)

    def _unsettled(self, problem: str, flag: str) -> BadInput:
        names = ", ".join(name[:40] for name in self.columns[:50])
        more = ", ..." if len(self.columns) > 50 else ""
        header = "" if self.has_header else " If the first row holds their names, give --header."
        where = self.sample[0].where if self.sample else self.path
        return BadInput(f"{where}: {problem}. Give {flag} one of: {names}{more}.{header}")


def plain_name(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def listed(names: Iterable[str], most: int = 20) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def count_words(text: str) -> int:
    return len(_WORD.findall(text, 0, 500))


def column_names(header: Sequence[str]) -> tuple[str, ...]:
    """Distinct names: a blank one is its number, and look-alikes have theirs added."""
    names = [name.strip() or str(number) for number, name in enumerate(header, 1)]
    while len(counts := Counter(map(plain_name, names))) < len(names):
        names = [
            name if counts[plain_name(name)] == 1 else f"{name} ({number})"
            for number, name in enumerate(names, 1)
        ]
    return tuple(names)


def take_sample(items: Iterable[T], size: Callable[[T], int]) -> list[T]:
    """The first items: fewer when they are large."""
    sample, total = [], 0
    for item in itertools.islice(items, limits.SAMPLE):
        sample.append(item)
        total += size(item)
        if total > limits.PIECE and len(sample) > 2:
            break
    return sample

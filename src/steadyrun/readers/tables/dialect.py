"""Cutting lines into cells, and telling what separates them."""

import contextlib
import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.settings import SEPARATORS
from steadyrun.readers.tables.table import take_sample

Line = tuple[int, str]
Record = tuple[int, list[str]]  # the line on which it starts, and its cells

_QUOTED = re.compile(r'"[^"]*("|$)')


@dataclass(frozen=True)
class Dialect:
    separator: str  # a line break for one cell per line
    padded: bool = False  # a space follows each separator

    @property
    def name(self) -> str:
        names = {character: name for name, character in SEPARATORS.items()}
        return names.get(self.separator, repr(self.separator))

    def split(self, path: Path, lines: Iterable[Line]) -> Iterator[Record]:
        """The records that are not blank."""
        source = _Source(lines)
        for number, line in source:
            if len(line) >= limits.COLUMNS and self._count(line) >= limits.COLUMNS:
                raise BadInput(
                    f"{path}:{number}: this row has more than the limit of {limits.COLUMNS:,} "
                    "cells. Check its line breaks, or give --separator."
                )
            if '"' in line and self.separator != "\n":
                cells = self._quoted(path, (number, line), source)
            else:
                cells = self._plain(line)
            if any(map(str.strip, cells)):
                yield number, cells

    @classmethod
    def of(cls, separator: str, lines: list[Line]) -> "Dialect":
        """The dialect of a file that starts with these lines."""
        bare = _QUOTED.sub('""', "\n".join(line for _, line in lines))
        is_tight = re.search(f'{re.escape(separator)}[^ "\n]', bare)
        return cls(
            separator, padded=separator not in "\t\n" and separator + " " in bare and not is_tight
        )

    def _count(self, line: str) -> int:
        return _QUOTED.sub("", line).count(self.separator)

    def _plain(self, line: str) -> list[str]:
        cells = line.split(self.separator)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells

    def _quoted(self, path: Path, first: Line, source: "_Source") -> list[str]:
        taken = [first]

        def feed() -> Iterator[str]:
            yield first[1] + "\n"
            length = len(first[1])
            for line in source:
                taken.append(line)
                length += len(line[1]) + 1
                if length > limits.RECORD or len(taken) > limits.ROW_LINES:
                    return
                yield line[1] + "\n"

        reader = csv.reader(
            feed(), delimiter=self.separator, skipinitialspace=self.padded, strict=True
        )
        with contextlib.suppress(csv.Error), contextlib.ExitStack() as undo:
            undo.callback(csv.field_size_limit, csv.field_size_limit(limits.RECORD))
            cells = next(reader)
            if self.separator != "\t" or not _are_whole_rows(taken):
                return cells
        if self.separator != "\t":
            raise BadInput(
                f"{path}:{first[0]}: a quote opened in this row is not closed at the end of its "
                f"cell, within {limits.RECORD:,} characters. Close it, and write a quote inside a "
                'cell as "". If the separator is not the '
                f"{self.name}, give --separator."
            )
        # Many programs write TSV with no quoting at all, so these quotes are part of the text.
        source.put_back(taken[1:])
        return self._plain(first[1])


def _are_whole_rows(lines: list[Line]) -> bool:
    """Whether a TSV cell that seems to span lines is two stray quotes in different rows."""
    rows = [line for _, line in lines if line]
    tabs = rows[0].count("\t")
    is_even = all(row.count("\t") == tabs and row[0] != "\t" for row in rows)
    return len(rows) > 1 and tabs > 0 and is_even


class _Source:
    """Lines, some of which may be read twice."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines = iter(lines)
        self._again: deque[Line] = deque()

    def __iter__(self) -> "_Source":
        return self

    def __next__(self) -> Line:
        return self._again.popleft() if self._again else next(self._lines)

    def put_back(self, lines: list[Line]) -> None:
        self._again.extendleft(reversed(lines))


def first_records(path: Path, lines: Iterable[Line], dialect: Dialect) -> list[Record]:
    """A sample, up to the first broken record. That one is reported when the table is read."""

    def sound() -> Iterator[Record]:
        with contextlib.suppress(BadInput):
            yield from dialect.split(path, lines)

    return take_sample(sound(), lambda record: sum(map(len, record[1])))


def usual_width(records: Iterable[Record]) -> int:
    """The commonest number of cells; of equals, the largest."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)

"""Cutting lines into cells, and telling what separates them."""

import contextlib
import csv
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from steadyrun.errors import BadInput
from steadyrun.recipes.reading import limits
from steadyrun.recipes.reading.settings import SEPARATORS

Line = tuple[int, str]
Record = tuple[int, list[str]]  # the line on which it starts, and its cells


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
        csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD))
        source = _Source(lines)
        for number, line in source:
            if len(line) > limits.COLUMNS and line.count(self.separator) >= limits.COLUMNS:
                self._check_width(path, number, line)
            if '"' in line and self.separator != "\n":
                cells = self._quoted(path, (number, line), source)
            else:
                cells = self._plain(line)
            if any(map(str.strip, cells)):
                yield number, cells

    def _check_width(self, path: Path, number: int, line: str) -> None:
        if '"' not in line:
            raise BadInput(
                f"{path}:{number}: this row has more than the limit of {limits.COLUMNS:,} cells. "
                "Check its line breaks, or give --separator."
            )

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
                if length > limits.RECORD:
                    return
                yield line[1] + "\n"

        reader = csv.reader(
            feed(), delimiter=self.separator, skipinitialspace=self.padded, strict=True
        )
        with contextlib.suppress(csv.Error):
            cells = next(reader)
            if self.separator != "\t" or not _are_whole_rows(taken, len(cells)):
                return cells
        if self.separator != "\t":
            raise BadInput(
                f"{path}:{first[0]}: a quote opened in this row is not closed at the end of a cell "
                f"(of at most {limits.RECORD:,} characters). Close it, and write a quote within a "
                'cell as "". If the cells are not parted by '
                f"{self.name}, give --separator."
            )
        # Many programs write TSV with no quoting at all, so these quotes are part of the text.
        source.put_back(taken[1:])
        return self._plain(first[1])


def _are_whole_rows(lines: list[Line], width: int) -> bool:
    """Whether a TSV cell that seems to span lines is two stray quotes in different rows."""
    rows = [line for _, line in lines if line]
    return len(rows) > 1 < width and all(
        row.count("\t") == width - 1 and row[0] != "\t" for row in rows
    )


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
    records: list[Record] = []
    length = 0
    with contextlib.suppress(BadInput):
        for record in itertools.islice(dialect.split(path, lines), limits.SAMPLE):
            records.append(record)
            length += sum(map(len, record[1]))
            if length > limits.PIECE and len(records) > 2:
                break
    return records


def usual_width(records: list[Record]) -> int:
    """The commonest number of cells; of equals, the largest."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)

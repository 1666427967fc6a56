"""From the rows of a CSV file or a sheet to a table: below the title, and named by the header."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers.account import counted
from steadyrun.readers.tables.header import count_titles, starts_with_header
from steadyrun.readers.tables.table import Row, Table, column_names, take_sample

Records = Iterator[tuple[int, list[Any]]]  # the cells of each row that is not blank, and its line

_REPEATS = "equal to the header"


class BrokenRow(BadInput):
    """With another separator, the row may be sound."""


class Grid:
    """`sample` has the first rows below the title. `has_header` is None if that is unclear."""

    def __init__(self, read: Callable[[], Records], header: bool | None, names: Collection[str]):
        def sound() -> Records:
            with contextlib.suppress(BrokenRow):  # it is reported when the table is read
                yield from ((line, list(map(str, cells))) for line, cells in read())

        start = take_sample(sound(), lambda record: sum(map(len, record[1])))
        self._read, self._titles = read, count_titles(start, names, header)
        self.sample = start[self._titles :]
        self.first_line, self.first = self.sample[0] if start else (0, [])
        self.has_header = header
        if header is None and start:
            self.has_header = starts_with_header(self.sample, names)

    def as_table(self, path: Path, facts: str, remedy: str) -> Table:
        """`facts` describe the file, and `remedy` is for a row of another width."""
        first, has_header, width = self.first, self.has_header, len(self.first)
        if not first:
            next(self._read(), None)  # raises if the first row is broken
            raise BadInput(f"{path} holds no rows. Name a file with data in it.")
        if has_header is None:
            raise BadInput(
                f"{path}:{self.first_line}: cannot tell whether this row names the columns or is "
                "data. Give --header or --no-header."
            )
        # Spreadsheets leave blank columns on the right.
        while has_header and all(_are_blank(c[width - 1 : width]) for _, c in self.sample):
            width -= 1
        columns = column_names(first[:width] if has_header else [""] * width)
        left_out = Counter({"above the header": self._titles})

        def rows() -> Iterator[Row]:
            repeats, at = 0, 0
            for line, cells in itertools.islice(self._read(), self._titles + has_header, None):
                if has_header and cells == first:  # files joined end to end repeat it
                    repeats, at = repeats + 1, at or line
                elif len(cells) == width or (len(cells) > width and _are_blank(cells[width:])):
                    yield Row(path, line, dict(zip(columns, cells, strict=False)))
                else:
                    raise BadInput(
                        f"{path}:{line}: this row has {counted(len(cells), 'cell')}, but line "
                        f"{self.first_line} has {width}. {remedy}."
                    )
            if repeats > left_out[_REPEATS]:
                left_out[_REPEATS] = repeats
                console.warn(f"{path}:{at}: left out {counted(repeats, 'row')} {_REPEATS}.")

        where = f"header on line {self.first_line}" if has_header else "no header"
        return Table(path, columns, has_header, f"{facts}, {where}", rows, left_out)


def _are_blank(cells: list[Any]) -> bool:
    return not "".join(map(str, cells)).strip()

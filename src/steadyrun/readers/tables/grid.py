"""From the rows of a CSV file or a sheet to a table: below the title, and named by the header."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers.account import counted
from steadyrun.readers.tables.header import Record, starts_with_header
from steadyrun.readers.tables.table import Row, Table, column_names

_REPEATS = "equal to the header"


@dataclass(frozen=True)
class Grid:
    records: Callable[[], Iterator[tuple[int, list[Any]]]]  # those that are not blank
    start: list[Record]  # a sample of them
    titles: int

    @property
    def sample(self) -> list[Record]:
        return self.start[self.titles :]


def as_table(
    path: Path, grid: Grid, header: bool | None, names: Collection[str], facts: str, remedy: str
) -> Table:
    """`facts` describe the file, and `remedy` is for a row of another width."""
    first_line, first = grid.sample[0]
    has_header = starts_with_header(grid.sample, names) if header is None else header
    if has_header is None:
        raise BadInput(
            f"{path}:{first_line}: cannot tell whether this row names the columns or is data. "
            "Give --header or --no-header."
        )
    width = len(first)
    # Spreadsheets leave blank columns on the right.
    while has_header and not any(
        "".join(cells[width - 1 : width]).strip() for _, cells in grid.sample
    ):
        width -= 1
    columns = column_names(first[:width] if has_header else [""] * width)
    left_out = Counter({"above the header": grid.titles})

    def rows() -> Iterator[Row]:
        repeats, first_repeat = 0, 0
        for line, cells in itertools.islice(grid.records(), grid.titles + has_header, None):
            if has_header and cells == first:  # files joined end to end repeat it
                repeats, first_repeat = repeats + 1, first_repeat or line
            elif len(cells) == width or (len(cells) > width and _are_blank(cells[width:])):
                yield Row(path, line, dict(zip(columns, cells, strict=False)))
            else:
                raise BadInput(
                    f"{path}:{line}: this row has {counted(len(cells), 'cell')}, but line "
                    f"{first_line} has {width}. {remedy}."
                )
        if repeats > left_out[_REPEATS]:
            left_out[_REPEATS] = repeats
            console.warn(f"{path}:{first_repeat}: left out {counted(repeats, 'row')} {_REPEATS}.")

    where = f"header on line {first_line}" if has_header else "no header"
    return Table(path, columns, has_header, f"{facts}, {where}", rows, left_out)


def _are_blank(cells: list[Any]) -> bool:
    return not "".join(map(str, cells)).strip()

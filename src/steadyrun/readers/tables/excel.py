"""The sheet of an Excel workbook that holds its table."""

import contextlib
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput, require
from steadyrun.readers import limits
from steadyrun.readers.formats import open_binary
from steadyrun.readers.tables.grid import Grid, Records
from steadyrun.readers.tables.table import Table, listed, plain_name, take_sample


def open_excel(path: Path, header: bool | None, names: Collection[str]) -> Table:
    with _opened(path) as book:
        starts = {
            sheet.title: take_sample(_records(path, sheet), lambda record: len(str(record)))
            for sheet in book.worksheets
            if sheet.sheet_state == "visible"
        }

    def promise(title: str) -> tuple[bool, int]:
        """A cover sheet or notes may come before the table."""
        tops = (str(cell)[:100] for _, cells in starts[title][:20] for cell in cells)
        return any(plain_name(top) in names for top in tops), min(len(starts[title]), 20)

    if not (titles := sorted(filter(starts.get, starts), key=promise, reverse=True)):
        raise BadInput(f"{path} holds no rows. Name a file with data in it.")
    if len(titles) > 1:
        console.warn(
            f"{path}: reading the sheet {titles[0]!r}, and not {listed(titles[1:])}. "
            "To read another, save it as a file of its own."
        )
    width = max(len(cells) for _, cells in starts[titles[0]])

    def records() -> Records:
        with _opened(path) as book:
            for line, cells in _records(path, book[titles[0]]):
                yield line, cells + [""] * (width - len(cells))

    grid = Grid(records, header, names)
    return grid.as_table(path, f"Excel, sheet {titles[0]!r}", "Mend the row")


def _records(path: Path, sheet: Any) -> Records:
    """The rows that are not blank, without the blank cells at their ends."""
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table
    rows = enumerate(sheet.iter_rows(values_only=True), 1)

    def some() -> list[tuple[int, list[Any]]]:
        with warnings.catch_warnings(action="ignore"):  # about features that it could not save
            return [(line, _trimmed(row)) for line, row in itertools.islice(rows, 256)]

    return limits.filled(path, itertools.chain.from_iterable(iter(some, [])), len)


def _trimmed(row: Sequence[Any]) -> list[Any]:
    cells = list(map(_cell, row))
    while cells and not str(cells[-1]).strip():
        cells.pop()
    return cells


def _cell(value: Any) -> Any:
    """Numbers stay numbers, so that no decimal mark has to be told."""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else value


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    openpyxl = require("openpyxl", "excel")
    with open_binary(path, "Excel workbook, or has a password") as file:
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        limits.check_unpacked(path, size, ratio=50)
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        yield book

"""CSV and TSV as people and spreadsheets save them.

`csv` cuts the rows, and the separator is the one by which it cuts them evenly. The sniffers of
libraries favour the commas in prose; docs/data.md has the comparison.
"""

import csv
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from steadyrun.base.decoding import encoding_name
from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.formats import extension
from steadyrun.readers.settings import SEPARATORS, Layout, separator_character
from steadyrun.readers.tables.grid import BrokenRow, Grid, Records
from steadyrun.readers.tables.header import usual_width
from steadyrun.readers.tables.table import Table, count_words, plain_name, take_sample
from steadyrun.readers.text import read_lines

_Line = tuple[int, str]

_BY_EXTENSION = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_NAMES = {character: name for name, character in SEPARATORS.items()}
_DECLARATION = re.compile(r'"?sep=([^"\0])"?[\t,; ]*', re.IGNORECASE)  # Excel's first line
_QUOTED = re.compile(r'"[^"]*("|$)')


def open_delimited(path: Path, encoding: str, layout: Layout, names: Collection[str]) -> Table:
    start = [line for _, line in take_sample(read_lines(path, encoding), lambda line: len(line[1]))]
    declared = _DECLARATION.fullmatch(start[0]) if start else None
    given = separator_character(layout.separator) if layout.separator else declared and declared[1]
    marks = given or "\t,;|"
    # In a padded file a space follows every separator, and is no part of the cell.
    bare = _QUOTED.sub('""', "\n".join(start[bool(declared) :]))
    spaced = (mark for mark in marks if mark not in "\t\n" and f"{mark} " in bare)
    padded = [mark for mark in spaced if not re.search(f'{re.escape(mark)}[^ "\n]', bare)]

    def records(mark: str) -> Records:
        lines = itertools.islice(read_lines(path, encoding), bool(declared), None)
        rows = _split(path, lines, mark, mark in padded)
        return limits.filled(path, rows, lambda cells: any(map(str.strip, cells)))

    grids = {mark: Grid(functools.partial(records, mark), layout.header, names) for mark in marks}
    mark = given or _evenest(path, grids, padded, names)
    grid, name = grids[mark], _NAMES.get(mark, repr(mark))
    if mark in padded and not (given or layout.header) and _may_be_sentences(grid, names):
        raise BadInput(
            f"{path}:{grid.first_line}: each {name} may part two cells, or belong to a sentence. "
            f"Give --separator {name}, or --separator line to keep the lines whole."
        )
    shape = f"{name}-separated" if len(grid.first) > 1 else "one column"
    remedy = (
        f"Mend the row, quoting any cell that holds a {name}, or give --separator "
        "('line' for one cell per line)"
    )
    return grid.as_table(path, f"{encoding_name(encoding)}, {shape}", remedy)


def _evenest(path: Path, grids: dict[str, Grid], padded: list[str], names: Collection[str]) -> str:
    """A known header, then the tab, settles a tie. One column has the extension's separator."""
    expected, ranks = _BY_EXTENSION.get(extension(path), ","), {}
    for mark, grid in grids.items():
        if (width := len(grid.first)) < 2:
            continue
        fit = sum(len(cells) == width for _, cells in grid.sample) / len(grid.sample)
        is_verse = mark in padded and not grid.has_header  # with a semicolon in most lines
        if mark == expected or (fit > 0.5 and width == usual_width(grid.sample) and not is_verse):
            is_named = _is_named(grid, names)
            length = min(len(grid.sample), 3)  # a sample that broke off at once shows nothing
            ranks[mark] = is_named, fit > 0.9, length, mark == "\t", fit, mark not in padded
    # A spreadsheet that parts cells by tabs or semicolons leaves the commas of one column bare.
    widths = {len(cells) for _, cells in grids[expected].sample[1:]}
    if len(grids[expected].first) == 1 and grids[expected].has_header and len(widths) > 1:
        expected = "\t"
    tied = [mark for mark in ranks if ranks[mark] == max(ranks.values())] or [expected]
    if len(tied) > 1:
        raise BadInput(
            f"{path}:{grids[tied[0]].first_line}: the cells could be parted by "
            f"{' or '.join(_NAMES[mark] for mark in tied)}. Give --separator."
        )
    return tied[0]


def _is_named(grid: Grid, names: Collection[str]) -> bool:
    return any(plain_name(cell[:100]) in names for cell in grid.first)


def _may_be_sentences(grid: Grid, names: Collection[str]) -> bool:
    """Whether nothing shows a table: no plain header, and no column of labels or numbers."""
    if grid.has_header and (_is_named(grid, names) or max(map(count_words, grid.first)) < 3):
        return False
    columns = zip(*(cells for _, cells in grid.sample), strict=False)
    are_prose = (2 * len(set(c)) > len(c) and max(map(count_words, c)) > 1 for c in columns)
    return len(grid.first) > 1 and all(are_prose)


def _split(path: Path, lines: Iterator[_Line], mark: str, padded: bool) -> Records:
    again: list[_Line] = []
    source = iter(lambda: again.pop() if again else next(lines, None), None)
    for number, line in source:
        if len(line) >= limits.COLUMNS and _count(line, mark) >= limits.COLUMNS:
            raise BrokenRow(
                f"{path}:{number}: this row has more than the limit of {limits.COLUMNS:,} "
                "cells. Check its line breaks, or give --separator."
            )
        if '"' in line and mark != "\n":
            taken = [(number, line)]
            cells = _quoted(taken, source, mark, padded)
            if cells and not (mark == "\t" and _are_whole_rows(taken)):
                yield number, cells
                continue
            if mark != "\t":
                raise BrokenRow(
                    f"{path}:{number}: a quote opened in this row is not closed at the end of its "
                    f"cell, within {limits.RECORD:,} characters. Close it, and write a quote "
                    'inside a cell as "". If the separator is another, give --separator.'
                )
            # Many programs write TSV with no quoting at all, so these quotes are part of the text.
            again += taken[:0:-1]
        cells = line.split(mark)
        yield number, [cell.lstrip(" ") for cell in cells] if padded else cells


def _count(line: str, mark: str) -> int:
    """The separators outside quotes, as far as the limit needs them."""
    return "".join(line.split('"', 2 * limits.COLUMNS)[::2]).count(mark)


def _quoted(taken: list[_Line], source: Iterator[_Line], mark: str, padded: bool) -> list[str]:
    """The cells of the row that starts in `taken`, to which its lines are added; none if broken."""

    def feed() -> Iterator[str]:
        yield taken[0][1] + "\n"
        length = len(taken[0][1])
        for line in source:
            taken.append(line)
            length += len(line[1]) + 1
            if length > limits.RECORD or len(taken) > limits.ROW_LINES:
                return
            yield line[1] + "\n"

    before = csv.field_size_limit(limits.RECORD)  # the limit belongs to the whole process
    try:
        return next(csv.reader(feed(), delimiter=mark, skipinitialspace=padded, strict=True))
    except csv.Error:
        return []
    finally:
        csv.field_size_limit(before)


def _are_whole_rows(lines: list[_Line]) -> bool:
    """Whether a TSV cell that seems to span lines is two stray quotes in different rows."""
    rows = [line for _, line in lines if line]
    tabs = rows[0].count("\t")
    return len(rows) > 1 and tabs > 0 and all(r.count("\t") == tabs and r[0] != "\t" for r in rows)

"""Cutting lines into cells with `csv`, and reading stray quotes in TSV as text."""

import csv
from collections.abc import Iterator
from pathlib import Path

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.tables.header import Record

Line = tuple[int, str]


class BrokenRow(BadInput):
    """With another separator, the row may be sound."""


def split(path: Path, lines: Iterator[Line], separator: str, padded: bool) -> Iterator[Record]:
    """Every record. A `padded` file has a space after each separator."""
    again: list[Line] = []
    source = iter(lambda: again.pop() if again else next(lines, None), None)
    for number, line in source:
        if len(line) >= limits.COLUMNS and _separators(line, separator) >= limits.COLUMNS:
            raise BrokenRow(
                f"{path}:{number}: this row has more than the limit of {limits.COLUMNS:,} "
                "cells. Check its line breaks, or give --separator."
            )
        if '"' in line and separator != "\n":
            taken = [(number, line)]
            cells = _quoted(taken, source, separator, padded)
            if cells and not (separator == "\t" and _are_whole_rows(taken)):
                yield number, cells
                continue
            if separator != "\t":
                raise BrokenRow(
                    f"{path}:{number}: a quote opened in this row is not closed at the end of its "
                    f"cell, within {limits.RECORD:,} characters. Close it, and write a quote "
                    'inside a cell as "". If the separator is another, give --separator.'
                )
            # Many programs write TSV with no quoting at all, so these quotes are part of the text.
            again += taken[:0:-1]
        cells = line.split(separator)
        yield number, [cell.lstrip(" ") for cell in cells] if padded else cells


def _separators(line: str, separator: str) -> int:
    return "".join(line.split('"', 2 * limits.COLUMNS)[::2]).count(separator)


def _quoted(taken: list[Line], source: Iterator[Line], separator: str, padded: bool) -> list[str]:
    """The cells of the row that starts in `taken`, to which its lines are added; none if broken."""

    def feed() -> Iterator[str]:
        yield taken[0][1] + "\n"
        length = len(taken[0][1])
        for line in source:
            taken.append(line)
            if (length := length + len(line[1]) + 1) > limits.RECORD or len(
                taken
            ) > limits.ROW_LINES:
                return
            yield line[1] + "\n"

    before = csv.field_size_limit(limits.RECORD)  # the limit belongs to the whole process
    try:
        return next(csv.reader(feed(), delimiter=separator, skipinitialspace=padded, strict=True))
    except csv.Error:
        return []
    finally:
        csv.field_size_limit(before)


def _are_whole_rows(lines: list[Line]) -> bool:
    """Whether a TSV cell that seems to span lines is two stray quotes in different rows."""
    rows = [line for _, line in lines if line]
    tabs = rows[0].count("\t")
    return len(rows) > 1 and tabs > 0 and all(r.count("\t") == tabs and r[0] != "\t" for r in rows)

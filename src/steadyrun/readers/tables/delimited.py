"""CSV and TSV as people and spreadsheets save them: the separator is the one that cuts evenly."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from steadyrun.base.decoding import encoding_name
from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.formats import extension
from steadyrun.readers.settings import SEPARATORS, separator_character
from steadyrun.readers.tables.dialect import BrokenRow, split
from steadyrun.readers.tables.grid import Grid, as_table
from steadyrun.readers.tables.header import Record, count_titles, starts_with_header, usual_width
from steadyrun.readers.tables.table import Table, count_words, plain_name, take_sample
from steadyrun.readers.text import read_lines

_BY_EXTENSION = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_NAMES = {character: name for name, character in SEPARATORS.items()}
_DECLARATION = re.compile(r'"?sep=([^"\0])"?[\t,; ]*', re.IGNORECASE)  # Excel's first line
_QUOTED = re.compile(r'"[^"]*("|$)')


@dataclass(frozen=True)
class _Cut(Grid):
    """The file as one separator cuts it."""

    separator: str
    padded: bool  # a space follows each separator

    @property
    def width(self) -> int:
        return len(self.sample[0][1]) if self.sample else 0

    @property
    def fit(self) -> float:
        """The share of records that are as wide as the first."""
        return sum(len(cells) == self.width for _, cells in self.sample) / len(self.sample)


def open_delimited(
    path: Path, encoding: str, separator: str | None, header: bool | None, names: Collection[str]
) -> Table:
    start = [line for _, line in take_sample(read_lines(path, encoding), lambda line: len(line[1]))]
    declared = _DECLARATION.fullmatch(start[0]) if start else None
    bare = _QUOTED.sub('""', "\n".join(start[bool(declared) :]))

    def cut_by(mark: str) -> _Cut:
        is_tight = mark in "\t\n" or re.search(f'{re.escape(mark)}[^ "\n]', bare)
        padded = f"{mark} " in bare and not is_tight

        def records() -> Iterator[Record]:
            lines = itertools.islice(read_lines(path, encoding), bool(declared), None)
            return limits.filled(path, split(path, lines, mark, padded), _is_filled)

        def sound() -> Iterator[Record]:
            with contextlib.suppress(BrokenRow):  # it is reported when the table is read
                yield from records()

        sample = take_sample(sound(), lambda record: sum(map(len, record[1])))
        return _Cut(records, sample, count_titles(sample, names, header), mark, padded)

    if separator or declared:
        cut = cut_by(separator_character(separator) if separator else declared[1])  # type: ignore[index]
    else:
        cut = _best(path, {mark: cut_by(mark) for mark in "\t,;|"}, names)
        if cut.padded and cut.width > 1 and _may_be_sentences(cut, header, names):
            raise BadInput(
                f"{path}:{cut.sample[0][0]}: each {_NAMES[cut.separator]} may part two cells, or "
                f"belong to a sentence. Give --separator {_NAMES[cut.separator]}, or --separator "
                "line to keep the lines whole."
            )
    if not cut.sample:
        next(cut.records(), None)  # raises if the first row is broken
        raise BadInput(f"{path} holds no rows. Name a file with data in it.")
    name = _NAMES.get(cut.separator, repr(cut.separator))
    facts = f"{encoding_name(encoding)}, {f'{name}-separated' if cut.width > 1 else 'one column'}"
    remedy = (
        f"Mend the row, quoting any cell that holds a {name}, or give --separator "
        "('line' for one cell per line)"
    )
    return as_table(path, cut, header, names, facts, remedy)


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _best(path: Path, cuts: dict[str, _Cut], names: Collection[str]) -> _Cut:
    """The cut that is even. A known header, then the tab, settles a tie."""
    expected = cuts[_BY_EXTENSION.get(extension(path), ",")]

    def rank(cut: _Cut) -> tuple[float, ...]:
        named = any(plain_name(cell[:100]) in names for cell in cut.sample[0][1])
        # A sample that broke off at once fits well, but shows nothing.
        length = min(len(cut.sample), 3)
        return named, cut.fit > 0.9, length, cut.separator == "\t", cut.fit, not cut.padded

    def is_plausible(cut: _Cut) -> bool:
        # Verse has a semicolon in most lines, but is no table.
        is_prose = cut.padded and not starts_with_header(cut.sample, names)
        return cut.width == usual_width(cut.sample) and cut.fit > 0.5 and not is_prose

    plausible = [c for c in cuts.values() if c.width > 1 and (c is expected or is_plausible(c))]
    tied = [cut for cut in plausible if rank(cut) == max(map(rank, plausible))]
    if len(tied) > 1:
        raise BadInput(
            f"{path}:{tied[0].sample[0][0]}: the cells could be parted by "
            f"{' or '.join(_NAMES[cut.separator] for cut in tied)}. Give --separator."
        )
    return tied[0] if tied else expected


def _may_be_sentences(cut: _Cut, header: bool | None, names: Collection[str]) -> bool:
    """Whether nothing shows a table: no header, and no column of labels or numbers."""
    if header or (header is None and starts_with_header(cut.sample, names)):
        return False
    columns = zip(*(cells for _, cells in cut.sample), strict=False)
    return all(
        2 * len(set(cells)) > len(cells) and max(map(count_words, cells)) > 1 for cells in columns
    )

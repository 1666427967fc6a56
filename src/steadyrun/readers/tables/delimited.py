"""CSV and TSV as people and spreadsheets save them."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from steadyrun.errors import BadInput
from steadyrun.readers.charsets import encoding_name
from steadyrun.readers.paths import extension
from steadyrun.readers.settings import separator_character
from steadyrun.readers.tables.dialect import Dialect, Line, Record, first_records, usual_width
from steadyrun.readers.tables.header import USUAL_NAMES, count_titles, starts_with_header
from steadyrun.readers.tables.table import Row, Table, column_names, plain_name, take_sample
from steadyrun.readers.text import read_lines

_CANDIDATES = "\t,;|"
_BY_EXTENSION = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|"}
_DECLARATION = re.compile(r'"?sep=([^"])"?[\t,; ]*', re.IGNORECASE)  # Excel's first line


@dataclass(frozen=True)
class _Layout:
    """One way to read the start of a file."""

    dialect: Dialect
    titles: int
    records: list[Record]  # a sample, from below the titles

    @property
    def width(self) -> int:
        return len(self.records[0][1]) if self.records else 0

    @property
    def fit(self) -> float:
        """The share of records that are as wide as the first."""
        return sum(len(cells) == self.width for _, cells in self.records) / len(self.records)


def open_delimited(
    path: Path, encoding: str, separator: str | None, header: bool | None, names: Collection[str]
) -> Table:
    declared = _DECLARATION.fullmatch(next(read_lines(path, encoding), (1, ""))[1])
    names = USUAL_NAMES | set(map(plain_name, names))

    def lines() -> Iterator[Line]:
        return itertools.islice(read_lines(path, encoding), bool(declared), None)

    start = take_sample(lines(), lambda line: len(line[1]))

    def try_separator(character: str) -> _Layout:
        dialect = Dialect.of(character, start)
        records = first_records(path, lines(), dialect)
        titles = 0 if header is False else count_titles(records, names, certain=bool(header))
        return _Layout(dialect, titles, records[titles:])

    if given := separator or (declared and declared[1]):
        layout = try_separator(_character(given))
    else:
        layout = _best(path, [try_separator(character) for character in _CANDIDATES], names)
    if not layout.records:
        next(layout.dialect.split(path, lines()), None)  # raises if the first row is broken
        raise BadInput(f"{path} holds no rows. Name a file with data in it.")

    first_line, first = layout.records[0]
    has_header = starts_with_header(layout.records, names) if header is None else header
    if has_header is None:
        raise BadInput(
            f"{path}:{first_line}: cannot tell whether this row names the columns or is data. "
            "Give --header or --no-header."
        )
    width = _used_width(layout.records) if has_header else len(first)
    columns = column_names(first[:width] if has_header else [""] * width)

    def rows() -> Iterator[Row]:
        records = layout.dialect.split(path, lines())
        for line, cells in itertools.islice(records, layout.titles, None):
            if has_header and cells == first:  # files joined end to end repeat it
                continue
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                raise BadInput(
                    f"{path}:{line}: this row has {len(cells)} "
                    f"{'cells' if len(cells) > 1 else 'cell'}, but "
                    f"line {first_line} has {width}. Mend the row, quoting any cell that holds a "
                    f"{layout.dialect.name}, or give --separator ('line' for one cell per line)."
                )
            yield Row(path, line, dict(zip(columns, cells, strict=False)))

    facts = [
        encoding_name(encoding),
        f"{layout.dialect.name}-separated" if width > 1 else "one column",
        f"header on line {first_line}" if has_header else "no header",
    ]
    return Table(path, columns, has_header, ", ".join(facts), rows)


def _character(separator: str) -> str:
    try:
        return separator_character(separator)
    except ValueError as error:
        raise BadInput(f"Bad separator (--separator) {separator!r}: {error}.") from None


def _best(path: Path, layouts: list[_Layout], names: Collection[str]) -> _Layout:
    """The layout that cuts the rows evenly. A known header, then the tab, settles a tie."""
    expected = _BY_EXTENSION.get(extension(path), ",")
    fallback = layouts[_CANDIDATES.index(expected)]

    def rank(layout: _Layout) -> tuple[float, ...]:
        named = any(plain_name(cell[:100]) in names for cell in layout.records[0][1])
        is_tab = layout.dialect.separator == "\t"
        # A sample that broke off at once fits well, but shows nothing.
        return named, layout.fit > 0.9, min(len(layout.records), 3), is_tab, layout.fit

    def is_plausible(layout: _Layout) -> bool:
        if layout.width < 2:
            return False
        # Verse has a semicolon in most lines, but is no table.
        is_prose = layout.dialect.padded and not starts_with_header(layout.records, names)
        return layout is fallback or (
            layout.width == usual_width(layout.records) and layout.fit > 0.5 and not is_prose
        )

    plausible = [layout for layout in layouts if is_plausible(layout)]
    if not plausible:
        return fallback
    best = max(map(rank, plausible))
    tied = [layout for layout in plausible if rank(layout) == best]
    tied = [layout for layout in tied if not layout.dialect.padded] or tied
    if len(tied) > 1:
        raise BadInput(
            f"{path}:{tied[0].records[0][0]}: the cells could be parted by "
            f"{' or '.join(layout.dialect.name for layout in tied)}. Give --separator."
        )
    return tied[0]


def _used_width(records: list[Record]) -> int:
    """The header's width without the blank columns that spreadsheets leave on the right."""
    width = len(records[0][1])
    return max(
        number
        for _, cells in records
        for number, cell in enumerate(cells[:width], 1)
        if cell.strip()
    )

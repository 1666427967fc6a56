"""Which columns are the label, the numbers and the categories; and rows read by them. No torch."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.recipes.ctr import cells
from steadyrun.recipes.ctr.settings import Format, Train

Records = NDArray[np.void]

_LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y", "class")
_ROW_NAME = re.compile(r"(?i)id|index|row[ _]?id|unnamed: 0")
_CODE_NAME = re.compile(r"(?i:(.*[\W_])?(id|zip|code)|zipcode|postcode|c\d+|cat_?\d+)|.*[a-z]I[dD]")
# Things that logs give by number, and the words for what is counted or measured.
_THINGS = {
    *("user", "uid", "customer", "item", "product", "sku", "movie", "ad", "campaign", "creative"),
    *("advertiser", "publisher", "site", "app", "device", "shop", "store", "brand", "session"),
    *("type", "category", "channel", "country", "region", "city", "os", "browser", "ip"),
}
_AMOUNTS = re.compile(
    r"(?i)(^|[\W_])(n|num|i\d+|int_?\d+|count|cnt|total|sum|age|price|cost|amount|income|score|"
    r"rating|size|length|width|height|weight|duration|\w{2,}[^su\W]s)($|[\W_])"
)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")
_CRITEO = tuple(str(number) for number in range(1, 41))  # a label, 13 numbers, 26 categories
_SAMPLE = 2000  # rows that tell numbers from categories
_CHUNK = 4096  # rows converted at a time


@dataclass(frozen=True)
class Columns:
    label: str
    numbers: Sequence[str]
    categories: Sequence[str]
    positive: str | None
    decimal: str | None
    order: Sequence[str]  # all columns of the training table, to read a file with no header

    @property
    def record(self) -> np.dtype[np.void]:
        numbers, categories = (len(self.numbers),), (len(self.categories),)
        return np.dtype(
            [("label", "u1"), ("numbers", "<f4", numbers), ("codes", "<u4", categories)]
        )

    def describe(self) -> str:
        parts = [f"label: {self.label}"]
        roles = {"numbers": self.numbers, "categories": self.categories}
        used = {self.label, *self.numbers, *self.categories}
        if unused := [name for name in self.order if name not in used]:
            roles["not used"] = unused
        for role, names in roles.items():
            shown = names if len(names) <= 12 else [*names[:3], "...", names[-1]]
            parts.append(f"{role} ({len(names)}): {', '.join(shown) or 'none'}")
        return "; ".join(parts)


def open_table(path: Path, format: Format, names: Sequence[str | None] = ()) -> readers.Table:
    return readers.open_table(path, format, [*names, *_LABEL_NAMES[:4]])


def choose_columns(path: Path, settings: Train, earlier: Columns | None = None) -> Columns:
    """The flags decide; then an `earlier` model of this table; then the names and first rows."""
    wanted = settings.label_column or (earlier.label if earlier else None)
    table = open_table(path, settings, [wanted])
    usual = _LABEL_NAMES if table.has_header else ["1"]
    label = table.column(wanted, usual=usual, flag="--label-column")
    positive: str | None = settings.positive
    decimal: str | None = settings.decimal
    if earlier:
        found = _find(table, earlier, labelled=False)
        roles = {found[name]: "--numbers" for name in earlier.numbers}
        roles |= {found[name]: "--categories" for name in earlier.categories}
        positive, decimal = positive or earlier.positive, decimal or earlier.decimal
    else:
        roles = _guess_roles(table)
    given = _given_roles(table, label, settings)
    roles |= given
    numbers = [name for name, role in roles.items() if role == "--numbers"]
    categories = [name for name, role in roles.items() if role == "--categories"]
    if not earlier:
        if table.columns != _CRITEO:
            _warn_of_ids(table, [name for name in numbers if name not in given])
        _warn_of_spellings(table, categories)
    if not numbers and not categories:
        raise BadInput(f"{path} has no column to predict {label} from. Check --separator.")
    return Columns(label, numbers, categories, positive, decimal, list(table.columns))


def _given_roles(table: readers.Table, label: str, settings: Train) -> dict[str, str]:
    roles = {label: "--label-column"}
    for role in ("numbers", "categories", "ignore"):
        for item in getattr(settings, role):
            for wanted in [item] if table.find([item]) else item.split(","):
                name = table.column(wanted.strip(), usual=(), flag=f"--{role}")
                if roles.setdefault(name, f"--{role}") != f"--{role}":
                    raise BadInput(f"Column {name} is both {roles[name]} and --{role}. Choose one.")
    return roles


def _guess_roles(table: readers.Table) -> dict[str, str]:
    sample = list(itertools.islice(table, _SAMPLE))
    if not sample:
        raise BadInput(f"{table.path} holds no rows.")
    roles = {name: _guess(name, sample, table.has_header) for name in table.columns}
    # Some of Criteo's hexadecimal codes look like numbers, and some of its counts are all missing.
    if table.columns == _CRITEO and sum(roles[n] == "--categories" for n in _CRITEO[14:]) > 13:
        return {name: "--numbers" if int(name) <= 14 else "--categories" for name in _CRITEO}
    return roles


def _guess(name: str, sample: Sequence[readers.Row], has_header: bool) -> str:
    column = [row.cells[name] for row in sample]
    if any(isinstance(cell, list | dict) for cell in column):
        return "--categories"  # reading it then says what is wrong, and where
    values = [cell for cell in column if not cells.is_missing(cell)]
    distinct = set(values)
    is_index = _ROW_NAME.fullmatch(name) or (has_header and name == "1")  # pandas leaves it blank
    is_margin = has_header and name.isdecimal() and not values  # left of a table on a sheet
    if is_margin or (is_index and len(distinct) == len(sample)):
        return "--ignore"
    is_thing = re.split(r"[\W_]", name.lower())[-1] in _THINGS and not _AMOUNTS.search(name)
    are_whole = not any("." in cells.text(cell) for cell in distinct)
    if are_whole and (is_thing or _CODE_NAME.fullmatch(name)):
        return "--categories"
    # A few typing errors do not turn numbers into categories: they are reported.
    numerals = set(filter(cells.is_numeral, distinct))
    mostly = sum(cell in numerals for cell in values) > 0.8 * len(values)
    return "--numbers" if mostly and 2 * len(numerals) > len(distinct) else "--categories"


def _warn_of_ids(table: readers.Table, names: Sequence[str]) -> None:
    """Nothing in a whole number tells whether it counts something or names it."""

    def may_be_ids(name: str) -> bool:
        column = (row.cells[name] for row in table.sample)
        values = {cells.text(cell) for cell in column if not cells.is_missing(cell)}
        return len(values) > 2 and all(map(str.isdecimal, values))

    if doubtful := ",".join(n for n in names if not _AMOUNTS.search(n) and may_be_ids(n)):
        console.warn(
            f"The whole numbers in {doubtful} are read as amounts, from which a model cannot "
            f"learn ids or codes. Give --categories {doubtful} if they are, else --numbers."
        )


def _warn_of_spellings(table: readers.Table, categories: Sequence[str]) -> None:
    """Codes may differ in letter case alone, so "Oslo" and "oslo" stay two categories."""
    for name in categories:
        seen: dict[str, str] = {}
        for row in table.sample:
            cell = row.cells[name]
            if isinstance(cell, str) and len(word := cells.text(cell)) > 2:
                other = seen.setdefault(word.casefold().rstrip("."), word)
                if other != word:
                    console.warn(
                        f"{row.where}: {word!r:.40} and {other!r:.40} are two categories of {name}."
                    )
                    break


def read_records(
    table: readers.Table, columns: Columns, format: Format, *, labelled: bool = True
) -> Iterator[tuple[list[readers.Row], Records]]:
    """The rows of a table, some at a time, with their records."""
    found = _find(table, columns, labelled)
    decimal = format.decimal or columns.decimal
    if decimal is None:
        _refuse_grouping_points(table, [found[name] for name in columns.numbers])
    label = _remembering(lambda cell: cells.label(cell, columns.positive))
    number = _remembering(lambda cell: cells.number(cell, decimal))
    category = _remembering(cells.category)

    rows = iter(table)
    while chunk := list(itertools.islice(rows, _CHUNK)):
        records = np.zeros(len(chunk), columns.record)
        if labelled:
            records["label"] = _convert(chunk, found[columns.label], label)
        for index, name in enumerate(columns.numbers):
            records["numbers"][:, index] = _convert(chunk, found[name], number)
        for index, name in enumerate(columns.categories):
            records["codes"][:, index] = _convert(chunk, found[name], category)
        yield chunk, records


def _find(table: readers.Table, columns: Columns, labelled: bool) -> dict[str, str]:
    """This table's name for each column: matched by name, or by place if one side has none."""
    unnamed = all(name == str(number) for number, name in enumerate(columns.order, 1))
    if unnamed or not table.has_header:
        order = list(columns.order)
        if not labelled and len(table.columns) == len(order) - 1:
            order.remove(columns.label)
        if len(order) != len(table.columns):
            raise BadInput(
                f"{table.path} has {len(table.columns)} columns, but the training data has "
                f"{len(order)}. Give it the same columns in the same order, with the label."
            )
        return dict(zip(order, table.columns, strict=True))

    found = {}
    for name in [columns.label] * labelled + [*columns.numbers, *columns.categories]:
        if (spelled := table.find([name])) is None:
            raise BadInput(f"{table.path} lacks the column {name!r} of the training data. Add it.")
        found[name] = spelled
    return found


def _refuse_grouping_points(table: readers.Table, names: Sequence[str]) -> None:
    """Among whole numbers, 1.382 and 4.096 are probably thousands, but may not be."""
    for name in names:
        spelled = [(row, str(row.cells[name])) for row in table.sample]
        spelled = [(row, cell) for row, cell in spelled if not cells.is_missing(cell)]
        dotted = [(row, cell) for row, cell in spelled if "." in cell and row.cells[name] == cell]
        if 3 <= len(dotted) < len(spelled) and all(_THOUSANDS.fullmatch(c) for _, c in dotted):
            row, cell = dotted[0]
            raise BadInput(
                f"{row.where}: {cell!r} in column {name} may be a fraction or count thousands. "
                "Give --decimal point for the first, or --decimal comma."
            )


def _remembering(convert: Callable[[Any], float]) -> Callable[[Any], float]:
    """Most cells repeat an earlier one, and looking it up is several times as quick."""
    remembered = functools.lru_cache(1 << 17)(convert)
    return lambda cell: remembered(cell) if type(cell) is str else convert(cell)


def _convert(rows: list[readers.Row], name: str, convert: Callable[[Any], float]) -> list[float]:
    values = []
    for row in rows:
        try:
            values.append(convert(row.cells[name]))
        except ValueError as error:
            cell = row.cells[name]
            raise BadInput(f"{row.where}: {cell!r:.60} in column {name} {error}.") from None
    return values

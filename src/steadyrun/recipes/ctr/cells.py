"""What one cell means as a label, a number or a category. Errors complete "the cell ..."."""

import contextlib
import math
import re
import unicodedata
from typing import Any

import xxhash

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n"})
_LABELS = {"1": 1, "true": 1, "t": 1, "yes": 1, "y": 1}
_LABELS |= {"0": 0, "false": 0, "f": 0, "no": 0, "n": 0, "-1": 0}
_WHOLE = re.compile(r"-?\d+\.0+")

_DECORATION = str.maketrans("−(", "--", "$€£%)'’ ")
_NUMERALS = {
    "point": re.compile(r"[-+]?(?=\.?\d)(\d{1,3}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?([eE][-+]?\d{1,3})?"),
    "comma": re.compile(r"[-+]?(?=,?\d)(\d{1,3}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d{1,3})?"),
}
_MARKS = {"point": str.maketrans("", "", ","), "comma": str.maketrans(",", ".", ".")}


def text(cell: Any) -> str:
    """One spelling for all formats: 7, "7" and the 7.0 of a column with gaps are the same."""
    spelled = _spelled(cell)
    if _WHOLE.fullmatch(spelled):
        return spelled.partition(".")[0]
    return spelled.lower() if spelled.lower() in ("true", "false") else spelled


def is_missing(cell: Any) -> bool:
    return _spelled(cell).lower() in _MISSING


def is_numeral(cell: Any) -> bool:
    """Whether it is a number, with either decimal mark."""
    bare = _spelled(cell).translate(_DECORATION)
    return any(numeral.fullmatch(bare) for numeral in _NUMERALS.values())


def label(cell: Any, positive: str | None) -> int:
    spelled = text(cell).lower()
    if positive is not None and spelled:
        return int(spelled == text(positive).lower())
    with contextlib.suppress(ValueError):
        spelled = text(float(spelled.replace(",", ".")))
    if spelled not in _LABELS:
        remedy = "name the label of a click with --positive" if spelled else "remove it"
        raise ValueError(f"is not a label such as 0 or 1. Mend the row, or {remedy}")
    return _LABELS[spelled]


def number(cell: Any, decimal: str | None) -> float:
    """The signed logarithm, which tames counts that span many orders of magnitude; or NaN."""
    if is_missing(cell):
        return math.nan
    mark = decimal if decimal and isinstance(cell, str) else "point"
    bare = _spelled(cell).translate(_DECORATION)
    if is_numeral(cell):
        if not _NUMERALS[mark].fullmatch(bare) or (decimal is None and "," in bare):
            raise ValueError("needs its decimal mark named. Give --decimal comma or point")
        if math.isfinite(value := float(bare.translate(_MARKS[mark]))):
            return math.copysign(math.log1p(abs(value)), value)
    raise ValueError("is not a finite number. Mend it, or train with the column in --categories")


def category(cell: Any) -> int:
    """A hash that is the same in every process. An empty cell is a category like any other."""
    return xxhash.xxh32_intdigest(text(cell).encode(errors="replace"))


def _spelled(cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise ValueError("holds several values. Leave the column out with --ignore")
    if cell is None or cell != cell:
        return ""
    return unicodedata.normalize("NFKC", str(cell)).strip()

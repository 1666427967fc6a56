"""Telling a table's header from its title and from its first row of data."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence

from steadyrun.readers.tables.table import TEXT_NAMES, count_words, plain_name

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

USUAL_NAMES = frozenset(TEXT_NAMES) | {
    *("label", "labels", "target", "class", "category", "sentiment", "click", "clicked"),
    *("id", "title", "prompt", "completion", "response", "instruction", "question", "answer"),
    *("messages", "conversations"),
}

_LABEL_LIKE = {*TEXT_NAMES, "question", "answer", "instruction", "response", "prompt", "title"}
_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+−]?[$€£]?[.,]?\d[\d.,:/ -]*([eE][-+]?\d+)?%?")  # dates and times too
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?", "\\n", "inf"}
_MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!"}


def count_titles(records: Sequence[Record], names: Collection[str], header: bool | None) -> int:
    """How many records stand above the header. `header` is what the user said of it."""
    for index in range(1, 0 if header is False else min(_TITLE_ROWS + 1, len(records) - 1)):
        above, rest = records[:index], records[index:]
        line, cells = rest[0]
        if len(cells) != usual_width(rest) or any(title == cells for _, title in above):
            continue
        is_narrower = all(
            len(title) < len(cells) or _filled(title) == 1 < _filled(cells) for _, title in above
        )
        # As wide as the table, a title shows by its gaps or by the blank line under it.
        is_apart = index <= 3 and (
            line > above[-1][0] + 1 or all(_filled(title) < _filled(cells) for _, title in above)
        )
        if (is_narrower or is_apart) and _has_usual_name(rest, names):
            return index
        if is_narrower and not _has_usual_name(records, names):
            verdict = starts_with_header(rest, names)
            if verdict or (header and verdict is None):
                return index
    return 0


def starts_with_header(records: Sequence[Record], names: Collection[str]) -> bool | None:
    """Whether the first record names the columns; None if that is unclear."""
    if _has_usual_name(records, names):
        return True
    votes = Counter(_vote(top, below) for top, below in _columns(records))
    if votes["name"]:
        if votes["name"] >= votes["value"]:
            return True
        return False if votes["value"] > 3 * votes["name"] else None
    if votes["value"] or votes["long sentence"] or votes["sentence"] > votes["odd one out"]:
        return False
    return True if votes["odd one out"] > votes["sentence"] else None


def usual_width(records: Sequence[Record]) -> int:
    """The commonest number of cells; of equals, the largest."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _has_usual_name(records: Sequence[Record], names: Collection[str]) -> bool:
    tops = _columns(records)
    named = {plain_name(top[:100]): below for top, below in tops if below.count(top) <= 1}
    found = [name for name in named if name in names]
    # In a row of data, "comment" or "question" may be a label. In a survey, a question is a name.
    may_be_label = all(
        name in _LABEL_LIKE and all(count_words(cell) < 3 for cell in named[name]) for name in found
    )
    if may_be_label and any(top.endswith("?") for top, _ in tops):
        return False
    return bool(found) and not any(
        _vote(top, below) in ("sentence", "long sentence") and not top.endswith("?")
        for top, below in tops
    )


def _vote(top: str, below: list[str]) -> str | None:
    """What the top cell of a column seems to be, given the cells below."""
    if top.lower() in _MISSING:
        return None
    values = [cell for cell in below if cell.lower() not in _MISSING]
    numbers = sum(map(_is_number, values))
    if _is_number(top):
        return "value" if numbers or not values else "odd one out"
    if top in values:
        return "value"
    if numbers > 0.9 * len(values):
        return "name"
    words, lengths = count_words(top), [count_words(value) for value in values]
    if values and statistics.median(lengths) < 3:
        is_category = len(values) >= 4 and min(Counter(values).values()) > 1
        return "odd one out" if is_category else None
    if words >= 15 and not top.endswith("?"):
        return "long sentence"
    if words >= 4 or top.endswith((".", "!", "。")) or "\n" in top:
        return "sentence"
    if not values or top.endswith((":", ",")):
        return None
    is_name = min(lengths) > words or not USUAL_NAMES.isdisjoint(plain_name(top).split())
    return "odd one out" if is_name else None


def _columns(records: Sequence[Record]) -> list[tuple[str, list[str]]]:
    first = records[0][1]
    rest = [cells for _, cells in records if cells != first]  # joined files repeat the header
    return [
        (top.strip(), [cells[index].strip() for cells in rest if index < len(cells)])
        for index, top in enumerate(first[:200])
    ]


def _is_number(cell: str) -> bool:
    return len(cell) < 50 and _NUMBER.fullmatch(cell) is not None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)

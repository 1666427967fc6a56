"""Texts and their labels, from tables or from lines that start with a label. Imports no torch."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.recipes.classify.settings import Columns

_LABEL_NAMES = (
    *("label", "labels", "target", "class", "category"),
    *("sentiment", "polarity", "intent", "topic", "y"),
)
_FASTTEXT = "__label__"
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")
_SAMPLE = 200  # lines
_MOST = 0.9  # of a sample; the rest may be broken rows, which are reported as such


@dataclass(frozen=True, slots=True)
class Example:
    where: str  # file:line
    text: str
    label: str = ""  # empty if there is none
    id: str | None = None


def read_labelled(paths: Iterable[str], columns: Columns) -> list[Example]:
    """The examples of some files, which must all have a label."""
    examples = _read(paths, columns, None)
    for example in examples:
        if not example.label:
            raise BadInput(f"{example.where}: the label is missing. Add it, or remove the row.")
    return examples


def read_texts(paths: Iterable[str], columns: Columns, labels: Iterable[str] = ()) -> list[Example]:
    """Examples that need no label. The `labels` that are expected help to tell one from a word."""
    return _read(paths, columns, set(map(label_key, labels)))


def label_key(label: str) -> str:
    """What all spellings of a label have in common."""
    return " ".join(_tidy(unicodedata.normalize("NFKC", label)).casefold().split())


def _tidy(label: str) -> str:
    """pandas writes 1 as 1.0, NumPy as 1.0e+00, and fastText as __label__1."""
    label = label.strip().removeprefix(_FASTTEXT)
    if _SCIENTIFIC.fullmatch(label):
        label = str(float(label))
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(label)) else label


def _read(paths: Iterable[str], columns: Columns, known: Collection[str] | None) -> list[Example]:
    """`known` is None where labels are required."""
    examples: list[Example] = []
    files = readers.find_files(paths)
    for path in files:
        from_file = _from_table if _is_table(path, columns) else _from_lines
        layout, found = from_file(path, columns, known)
        before = len(examples)
        examples += found
        if len(examples) == before:
            raise BadInput(f"{path} holds no examples. Give a table, or one example per line.")
        if path in files[:5]:
            console.say(f"{path}: {len(examples) - before:,} examples; {layout}")
    return examples


def _lines(path: Path, columns: Columns) -> Iterator[tuple[int, str]]:
    for number, line in readers.read_lines(path, columns.encoding):
        if line.strip():
            yield number, line.lstrip("\ufeff")  # files joined end to end keep their marks


def _sample(path: Path, columns: Columns) -> list[str]:
    return [line for _, line in itertools.islice(_lines(path, columns), _SAMPLE)]


def _mostly(test: Callable[[str], object], items: Sequence[str]) -> bool:
    return sum(bool(test(item)) for item in items) >= _MOST * len(items) > 0


def _is_table(path: Path, columns: Columns) -> bool:
    """Whether the file has cells. In prose a comma has a space after it, and tabs are rare."""
    if readers.kind(path) != "text":
        return True
    sample = _sample(path, columns)
    if columns.separator is not None:
        separator = readers.separator_character(columns.separator)
        return separator != " " and _mostly(lambda line: separator in line, sample)
    return _mostly(re.compile(r"\S *\t\s*\S|^[^\s,;|]*[,;|]\S|\"[,;|]\S").search, sample)


def _from_lines(
    path: Path, columns: Columns, known: Collection[str] | None
) -> tuple[str, Iterator[Example]]:
    lines = _lines(path, columns)
    sample = [_split(line) for line in _sample(path, columns)]
    headed = columns.header
    if headed is None:
        headed = bool(sample) and _is_header(*sample[0])
    if headed:
        next(lines, None)
    labelled = True if known is None else columns.label_first
    if labelled is None:
        labelled = _are_labels([first for first, _ in sample[headed:]], known or ())
    if not labelled:
        return "a text per line", (Example(f"{path}:{n}", line.strip()) for n, line in lines)

    return "a label and a text per line", (_labelled(f"{path}:{n}", line) for n, line in lines)


def _labelled(where: str, line: str) -> Example:
    label, text = _split(line)
    if text.startswith(_FASTTEXT):
        raise BadInput(
            f"{where}: this line has several labels, but a text has one class. Keep one."
        )
    return Example(where, text, _tidy(label))


def _split(line: str) -> tuple[str, str]:
    first, *rest = line.split(None, 1)
    return first.rstrip(":,;") or first, "".join(rest).strip()


def _is_header(first: str, rest: str) -> bool:
    return first.lower() in _LABEL_NAMES and rest.lower() in readers.TEXT_NAMES


def _are_labels(words: Sequence[str], known: Collection[str]) -> bool:
    """Whether these first words of lines, or cells of a column, are labels."""
    numbers = not known and len(set(words)) <= len(words) / 2

    def is_label(word: str) -> bool:
        key = label_key(word)
        return key in known or word.startswith(_FASTTEXT) or (numbers and key.isdecimal())

    return _mostly(is_label, words)


def _from_table(
    path: Path, columns: Columns, known: Collection[str] | None
) -> tuple[str, Iterator[Example]]:
    names = [columns.text_column, columns.label_column, "polarity", "intent"]
    table = readers.open_table(path, columns, names)
    ids = table.find(["id", "idx"])
    label = _named_label(table, columns.label_column, needed=known is None)
    text = table.text_column(columns.text_column, besides=[label, ids])
    if label is None or (label == text and columns.label_column is None):
        label = _unnamed_label(table, [c for c in table.columns if c not in (text, ids)], known)
    if label == text:
        raise BadInput(
            f"{path}: column {text!r} cannot be both the text and the label. "
            "Check --text-column and --label-column."
        )

    def examples() -> Iterator[Example]:
        for row in table:
            yield Example(
                row.where,
                _cell(row, text).strip(),
                _tidy(_cell(row, label)) if label else "",
                _cell(row, ids) if ids else None,
            )

    labels = f"labels in {label!r}" if label else "no labels"
    return f"{table.description}, text in column {text!r}, {labels}", examples()


def _named_label(table: readers.Table, wanted: str | None, *, needed: bool) -> str | None:
    if wanted is None:
        return table.find(_LABEL_NAMES)
    try:
        return table.column(wanted, usual=(), flag="--label-column")
    except BadInput:
        if needed:
            raise
        return None  # the flag is meant for the files that have labels


def _unnamed_label(
    table: readers.Table, others: Sequence[str], known: Collection[str] | None
) -> str | None:
    """The only other column whose values repeat as labels do, or are the labels expected."""
    cells = {name: [str(row.cells[name]) for row in table.sample] for name in others}
    others = [name for name in others if any(map(str.strip, cells[name]))]
    if known is not None:
        fitting = [name for name in others if known and _are_labels(cells[name], known)]
        return fitting[0] if len(fitting) == 1 else None
    fitting = [name for name in others if len(set(cells[name])) <= len(cells[name]) / 2]
    if len(fitting := fitting or others) != 1:
        raise BadInput(
            f"{table.path}: cannot tell which column holds the labels. Add one, or give "
            f"--label-column one of: {', '.join(name[:40] for name in table.columns[:50])}."
        )
    return fitting[0]


def _cell(row: readers.Row, column: str) -> str:
    cell = row.cells[column]
    if isinstance(cell, list | dict):
        raise BadInput(
            f"{row.where}: {column!r} holds {cell!r:.60}, but an example has one text and one "
            "label. Mend the record, or choose with --text-column and --label-column."
        )
    return readers.as_text(row.where, column, cell)

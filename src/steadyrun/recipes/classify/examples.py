"""Texts and their labels, from tables or from plain text. Imports no torch."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers.account import counted
from steadyrun.readers.tables.table import listed
from steadyrun.recipes.classify import plain
from steadyrun.recipes.classify.example import LABEL_NAMES, Example, are_known, label_key, tidy
from steadyrun.recipes.classify.settings import Columns

# The columns of two texts that are judged together, as the usual data sets name them.
_PAIRS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
    *((f"{name} {a}", f"{name} {b}") for name in ("sentence", "text") for a, b in ("12", "ab")),
    *(("premise", "hypothesis"), ("text", "text_pair"), ("claim", "evidence")),
    *(("question", "sentence"), ("question", "passage"), ("query", "passage")),
    ("#1 String", "#2 String"),
)


def read_labelled(
    paths: Sequence[str], columns: Columns, labels: Iterable[str] = ()
) -> list[Example]:
    """Examples that must all have a label. The `labels` that are expected help to find it."""
    examples = _read(paths, columns, set(map(label_key, labels)), needed=True)
    for example in examples:
        if not example.label:
            raise BadInput(f"{example.where}: the label is missing. Add it, or remove the row.")
    return examples


def read_texts(paths: Sequence[str], columns: Columns, labels: Iterable[str] = ()) -> list[Example]:
    """Examples that need no label. The `labels` that are expected help to tell one from a word."""
    return _read(paths, columns, set(map(label_key, labels)), needed=False)


def _read(
    paths: Sequence[str], columns: Columns, known: Collection[str], *, needed: bool
) -> list[Example]:
    files, account = readers.find_files(paths), readers.Account()
    examples: list[Example] = []
    by_name = plain.classes_of(files, columns, known) if needed or known else None
    if by_name and (needed or are_known(list(by_name[0].values()), known)):
        classes, whole = by_name
        layout = "one text, labelled by its folder" if whole else "a text per line, of one class"
        for path, name in classes.items():
            examples += plain.from_class(path, tidy(name), columns, whole=whole)
            account.add(layout)
        if others := [path.name for path in files if path not in classes]:
            console.warn(f"Left out {listed(others, 6)}: only the classes' folders are read.")
    else:
        for path in files:
            read = plain.from_lines if plain.holds_lines(path, columns) else _from_table
            layout, found, left_out = read(path, columns, known, needed=needed)
            if not found:
                raise BadInput(f"{path} holds no examples. Give a table, or one example per line.")
            examples += found
            account.add(layout, left_out)
    console.say(account.describe(readers.label(paths), counted(len(examples), "example")))
    return examples


def _from_table(
    path: Path, columns: Columns, known: Collection[str], *, needed: bool
) -> tuple[str, list[Example], Counter[str]]:
    names = [columns.label_column, "polarity", "intent", *(pair[0] for pair in _PAIRS)]
    table = readers.open_table(
        path, columns, [*names, columns.text_column, *(columns.text_column or "").split(",")]
    )
    ids = table.find(["id", "idx"])
    label = _named_label(table, columns.label_column, needed=needed)
    text, pair = _text_columns(table, columns.text_column, besides=[label, ids])
    if label is None or (label == text and columns.label_column is None):
        others = [name for name in table.columns if name not in (text, pair, ids)]
        label = _unnamed_label(table, others, None if needed else known)
    if label is not None and label in (text, pair):
        raise BadInput(
            f"{path}: column {label!r} cannot be both the text and the label. "
            "Check --text-column and --label-column."
        )
    examples = []
    for row in table:
        words, name = _cell(row, text).strip(), _cell(row, label) if label else ""
        plain.refuse_several(row.where, name and f"{name} {words}")
        second = _cell(row, pair).strip() if pair else None
        examples.append(
            Example(row.where, words, tidy(name), _cell(row, ids) if ids else None, second)
        )
    texts = f"pairs of texts in {text!r} and {pair!r}" if pair else f"text in column {text!r}"
    labels = f"labels in {label!r}" if label else "no labels"
    layout = f"{table.description}, {texts}, {labels}{table.unused(text, pair, label, ids)}"
    return layout, examples, table.left_out


def _text_columns(
    table: readers.Table, wanted: str | None, besides: Sequence[str | None]
) -> tuple[str, str | None]:
    """The column of the text, and that of the second text of a pair."""
    if wanted and wanted.count(",") == 1 and not table.find([wanted]):
        first, second = (table.text_column(name.strip()) for name in wanted.split(","))
        return first, second
    for names in () if wanted else _PAIRS:
        text, pair = (table.find([name]) for name in names)
        if text and pair and text not in besides and pair not in besides:
            return text, pair
    try:
        text = table.text_column(wanted, besides=besides)
    except BadInput as error:
        raise BadInput(f"{error} For pairs of texts, name two: FIRST,SECOND.") from None
    if not wanted and (others := table.prose(besides=[text, *besides])):
        console.warn(
            f"{table.path}: the text in {listed(others)} is not read. If the label is about two "
            f"texts, give --text-column '{others[0]},{text}'; if not, --text-column {text!r}."
        )
    return text, None


def _named_label(table: readers.Table, wanted: str | None, *, needed: bool) -> str | None:
    if wanted is None:
        return table.find(LABEL_NAMES)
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
        fitting = [name for name in others if known and are_known(cells[name], known)]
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

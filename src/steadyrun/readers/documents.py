"""Any file as documents for a language model."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from steadyrun.base import console
from steadyrun.base.decoding import AnyPath, encoding_name
from steadyrun.readers import limits
from steadyrun.readers.dialogue import as_text
from steadyrun.readers.formats import kind
from steadyrun.readers.parts import Document, Part, Streamed
from steadyrun.readers.settings import Reading
from steadyrun.readers.tables.opening import open_table
from steadyrun.readers.tables.table import Table
from steadyrun.readers.text import choose_encoding, read_text


@dataclass(frozen=True)
class Documents:
    """The documents of one file. Each iteration reads it again."""

    description: str  # what was detected, in a line
    read: Callable[[], Iterator[Document]]
    left_out: Counter[str] = field(default_factory=Counter)  # as `Table.left_out`

    def __iter__(self) -> Iterator[Document]:
        return self.read()


def read_documents(path: AnyPath, options: Reading | None = None) -> Documents:
    """Plain text is one document; so is each row of a table and each array of token ids."""
    path, options = Path(path), options or Reading()
    if kind(path) == "text":
        return _from_text(path, choose_encoding(path, options.encoding))
    if kind(path) == "tokens":
        from steadyrun.readers.tokens import read_arrays

        return Documents("token ids", lambda: read_arrays(path))
    return _from_table(open_table(path, options, [options.text_column]), options.text_column)


def _from_text(path: Path, encoding: str) -> Documents:
    def parts() -> Iterator[Part]:
        blank = 0
        for piece in read_text(path, encoding):
            blank = blank + piece.count("\n") if piece.isspace() else 0
            if blank > limits.BLANKS:
                raise limits.too_blank(str(path))
            yield Part(piece)

    def read() -> Iterator[Document]:
        if any(read_text(path, encoding)):
            yield Document(str(path), Streamed(parts))

    return Documents(f"{encoding_name(encoding)}, plain text", read)


def _from_table(table: Table, wanted: str | None) -> Documents:
    column = table.text_column(wanted)
    warn_once = functools.cache(console.warn)

    def read() -> Iterator[Document]:
        empty, first = 0, ""
        for row in table:
            where = row.where
            if (text := as_text(where, column, row.cells[column])).strip():
                yield Document(where, (Part(text),))
            else:
                empty, first = empty + 1, first or where
        if empty:
            table.left_out["with no text"] = empty
            others = f" and {empty - 1:,} more" if empty > 1 else ""
            warn_once(f"{first}: skipped this record{others}, with no text to train on")

    words = f"text in column {column!r}{table.unused(column)}"
    return Documents(f"{table.description}, {words}", read, table.left_out)

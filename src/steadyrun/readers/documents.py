"""Any file as documents for a language model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrun.base import console
from steadyrun.base.decoding import AnyPath, encoding_name
from steadyrun.readers import limits
from steadyrun.readers.dialogue import as_text
from steadyrun.readers.formats import kind
from steadyrun.readers.settings import Reading
from steadyrun.readers.tables.opening import open_table
from steadyrun.readers.tables.table import Table
from steadyrun.readers.text import choose_encoding, read_text

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(slots=True)  # not frozen, for the same reason as `Row`
class Part:
    """Text, or token ids. A long text is cut into parts anywhere, even within a word."""

    content: "str | NDArray[Any]"
    trained: bool = True  # False for prompts and users' turns


@dataclass(slots=True)
class Document:
    where: str
    parts: Iterable[Part]  # to be read once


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
        found = choose_encoding(path, options.encoding)
        return Documents(f"{encoding_name(found)}, plain text", lambda: _from_text(path, found))
    if kind(path) == "tokens":
        return Documents("token ids", lambda: _from_arrays(path))
    table = open_table(path, options, [options.text_column])
    column = table.text_column(options.text_column)
    description = f"{table.description}, text in column {column!r}{table.unused(column)}"
    return Documents(description, lambda: _from_table(table, column), table.left_out)


def _from_text(path: Path, encoding: str) -> Iterator[Document]:
    def parts() -> Iterator[Part]:
        blank = 0
        for piece in read_text(path, encoding):
            blank = blank + piece.count("\n") if piece.isspace() else 0
            if blank > limits.BLANKS:
                raise limits.too_blank(str(path))
            yield Part(piece)

    if any(read_text(path, encoding)):
        yield Document(str(path), parts())


def _from_arrays(path: Path) -> Iterator[Document]:
    from steadyrun.readers.tokens import read_arrays

    for where, ids in read_arrays(path):
        starts = range(0, len(ids), limits.PIECE)
        yield Document(where, [Part(ids[start : start + limits.PIECE]) for start in starts])


def _from_table(table: Table, column: str) -> Iterator[Document]:
    empty, first = 0, ""
    for row in table:
        where = row.where
        if (text := as_text(where, column, row.cells[column])).strip():
            yield Document(where, (Part(text),))
        else:
            empty, first = empty + 1, first or where
    if empty > table.left_out["with no text"]:
        table.left_out["with no text"] = empty
        others = f" and {empty - 1:,} more" if empty > 1 else ""
        console.warn(f"{first}: skipped this record{others}, with no text to train on")

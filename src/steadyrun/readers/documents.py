"""Any file as documents for a language model."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from steadyrun.base import console
from steadyrun.base.decoding import AnyPath, encoding_name
from steadyrun.errors import BadInput
from steadyrun.readers.dialogue import CHAT_NAMES, as_text, as_turns, chat_parts, is_turn
from steadyrun.readers.formats import kind
from steadyrun.readers.parts import Document, Part, Streamed
from steadyrun.readers.settings import Reading
from steadyrun.readers.tables.opening import open_table
from steadyrun.readers.tables.table import Row, Table
from steadyrun.readers.text import choose_encoding, read_text

_ANSWER_NAMES = ("completion", "response", "output", "answer")

_Layout = tuple[str, Callable[[Row], Iterable[Part]]]  # in words, and how a row becomes parts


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
    def read() -> Iterator[Document]:
        if any(read_text(path, encoding)):
            yield Document(str(path), Streamed(lambda: map(Part, read_text(path, encoding))))

    return Documents(f"{encoding_name(encoding)}, plain text", read)


def _from_table(table: Table, wanted: str | None) -> Documents:
    words, to_parts = _layout(table, wanted)
    warn_once = functools.cache(console.warn)

    def read() -> Iterator[Document]:
        empty, first = 0, ""
        for row in table:
            if parts := tuple(to_parts(row)):
                yield Document(row.where, parts)
            else:
                empty, first = empty + 1, first or row.where
        if empty:
            table.left_out["with no text"] = empty
            others = f" and {empty - 1:,} more" if empty > 1 else ""
            warn_once(f"{first}: skipped this record{others}, with no text to train on")

    return Documents(f"{table.description}, {words}", read, table.left_out)


def _layout(table: Table, wanted: str | None) -> _Layout:
    def holds_chats(column: str) -> bool:
        chats = (as_turns(row.cells[column]) for row in table.sample)
        return any(turns and is_turn(turns[0]) for turns in chats)

    if wanted is None:
        if (chat := table.find(CHAT_NAMES)) and holds_chats(chat):
            return _chats(chat)
        answer, prompt = table.find(_ANSWER_NAMES), table.find(["prompt"])
        if answer and prompt:
            return (_chats if holds_chats(prompt) else _completions)(prompt, answer)
        if answer and (question := table.find(["instruction", "question"])):
            return _instructions(question, table.find(["input", "context"]), answer)
    column = table.text_column(wanted)
    words, to_parts = _chats(column) if holds_chats(column) else _texts(column)
    return words + table.unused(column), to_parts


def _cell(row: Row, column: str) -> str:
    return as_text(row.where, column, row.cells[column])


def _texts(column: str) -> _Layout:
    def to_parts(row: Row) -> Iterator[Part]:
        if (text := _cell(row, column)).strip():
            yield Part(text)

    return f"text in column {column!r}", to_parts


def _completions(prompt: str, answer: str) -> _Layout:
    def to_parts(row: Row) -> Iterator[Part]:
        if (completion := _cell(row, answer)).strip():
            if text := _cell(row, prompt):
                yield Part(text, trained=False)
            yield Part(completion)

    return f"prompts in {prompt!r}, trained on {answer!r} alone", to_parts


def _instructions(question: str, context: str | None, answer: str) -> _Layout:
    def to_parts(row: Row) -> Iterator[Part]:
        asked = (_cell(row, column) for column in (question, context) if column)
        turns = [
            {"role": "user", "content": "\n\n".join(filter(str.strip, asked))},
            {"role": "assistant", "content": _cell(row, answer)},
        ]
        return chat_parts(row.where, turns)

    return f"{question!r} and {answer!r} as chats, trained on the answers alone", to_parts


def _chats(*columns: str) -> _Layout:
    def to_parts(row: Row) -> Iterator[Part]:
        turns = []
        for column in columns:
            if cell := row.cells[column]:
                if (found := as_turns(cell)) is None:
                    raise BadInput(
                        f"{row.where}: {column!r} is not a list of turns, each with a role and "
                        "content. Mend the record."
                    )
                turns += found
        return chat_parts(row.where, turns)

    return f"chats in {' and '.join(map(repr, columns))}, trained on the answers alone", to_parts

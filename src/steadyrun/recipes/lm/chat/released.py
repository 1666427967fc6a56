"""Carry on a run of version 0.1 whose data is now read otherwise.

That version recorded only a fingerprint of its tokens. To tell the same data from other data, the
records that are read today are flattened into those tokens once more, and never trained on.
"""

import contextlib
import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers import Document, Part, Row
from steadyrun.readers.dialogue import CHAT_NAMES
from steadyrun.readers.tables.table import plain_name
from steadyrun.recipes.lm.chat.data import Data
from steadyrun.text import holdout, token_file, tokenising
from steadyrun.text.corpus import VAL, Corpus
from steadyrun.text.records.reading import ANSWERS, INPUTS, QUESTIONS, RecordTable
from steadyrun.text.records.record import Chat, Completion, RecordAccount
from steadyrun.text.source import Source
from steadyrun.text.token_file import TokenFile
from steadyrun.text.tokenizer import Tokenizer

_CORRECTED = "corrected reading"
_SEEN = 200  # records from which that version took the names of the columns
_RECORDS = (
    "each record is now an example of its own, --batch-size counts records, every answer has its "
    "end token, and fields that were dropped are read; chats keep the plain layout"
)
_START = "texts now begin with the tokenizer's beginning-of-text token"


def identity(
    before: Mapping[str, Any], data: Data, corpus: Corpus, tokenizer: Tokenizer, fraction: Any
) -> dict[str, Any]:
    """Entries that replace the data's fingerprints by the recorded ones, and add today's."""
    applies = {_RECORDS: data.of_records, _START: tokenizer.start_ids}
    changes = [change for change in applies if applies[change]]
    if not (data.decisions.is_released and changes):
        return {}
    sources, message = data.sources, "; ".join(changes)
    keys = {
        name: f"data of {name if len(sources.train) > 1 else 'train'}" for name in sources.train
    }
    set_keys = {name: f"data of the set {name}" for name in (*corpus.held, VAL)}
    if before and _CORRECTED not in before:
        for name, source in sources.train.items():
            _check(before.get(keys[name]), source, data, tokenizer, 0 if sources.val else fraction)
        for name, source in sources.val.items():
            _check(before.get(set_keys[name]), source, data, tokenizer, 0)
        console.warn(
            f"An earlier version began this run, and its reading of the data has been corrected: "
            f"{message}. The weights, the optimizer and the step are kept."
        )
    recorded = {key: before[key] for key in (*keys.values(), *set_keys.values()) if key in before}
    today = {f"{keys[name]}, as now read": each.fingerprint for name, each in corpus.train.items()}
    today |= {f"{set_keys[n]}, as now read": each.fingerprint for n, each in corpus.held.items()}
    return recorded | today | {_CORRECTED: message}


def _check(recorded: Any, source: Source, data: Data, tokenizer: Tokenizer, fraction: Any) -> None:
    if recorded is None:
        return
    bare = copy.copy(tokenizer)
    bare.start_ids = ()
    for file in _token_files(source, data, bare):
        if len(file) and recorded.endswith(holdout.split(file, fraction).train.fingerprint):
            return
    raise BadInput(
        f"The data of {source.label} is not what this run was trained on. To carry the run on, "
        "give it that data. To train on this, name another folder, with --model set to this run."
    )


def _token_files(source: Source, data: Data, tokenizer: Tokenizer) -> Iterator[TokenFile]:
    """The ways in which that version may have taken the source: as records, or as one column."""
    tables = data.of_records[source].tables if source in data.of_records else {}
    if not tables:
        yield source.tokens(tokenizer)
        return

    def documents(read: Callable[[RecordTable], Iterator[Document]]) -> Iterator[Document]:
        for path in source.files:
            if path in tables:
                yield from read(tables[path])
            else:
                with dataclasses.replace(source, files=(path,)).documents(
                    "Reading", readers.Account()
                ) as others:
                    yield from others

    for read in (_as_records, _as_text):
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(BadInput):
            path = Path(folder, "tokens")
            token_file.write(path, tokenising.tokenise(documents(read), tokenizer), tokenizer, {})
            yield TokenFile(path)


def _as_text(records: RecordTable) -> Iterator[Document]:
    column = records.table.text_column(None)
    for row in records.table:
        if (text := readers.as_text(row.where, column, row.cells[column])).strip():
            yield Document(row.where, [Part(text)])


def _as_records(records: RecordTable) -> Iterator[Document]:
    table = records.table
    known = {*CHAT_NAMES, *QUESTIONS, *ANSWERS}
    known |= set() if table.find(["prompt"]) else set(INPUTS)
    early = {c for row in table.sample[:_SEEN] for c in row.cells if row.cells[c] is not None}
    kept = [
        c
        for c in table.columns
        if c in early and (plain_name(c) in known or c in records.named.values())
    ]

    def rows() -> Iterator[Row]:
        return (Row(row.path, row.line, {c: row.cells[c] for c in kept}) for row in table)

    narrow = RecordTable(dataclasses.replace(table, columns=tuple(kept), rows=rows), records.named)
    for record in narrow.records(RecordAccount(), prefers_chats=False):
        if parts := list(_parts(record.versions[0])):
            yield Document(record.where, parts)


def _parts(record: Chat | Completion) -> Iterator[Part]:
    if isinstance(record, Completion):
        if record.answer.strip():
            if record.prompt:
                yield Part(record.prompt, trained=False)
            yield Part(record.answer)
        return
    prompt = ""
    for turn in record.turns:
        if not (text := turn.message["content"]).strip():
            continue
        if turn.role == "assistant" and turn.weight:
            yield Part(f"{prompt}Assistant:", trained=False)
            yield Part(f" {text}\n")
            prompt = ""
        else:
            prompt += f"{turn.role.capitalize()}: {text}\n"

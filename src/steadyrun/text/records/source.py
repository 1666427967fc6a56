"""The files of a corpus of records, and the way from them to a token file.

Each sequence is a document of that file. An empty document joins the two beside it into one record.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from steadyrun import readers
from steadyrun.base import cache, console, files
from steadyrun.base.settings import pick
from steadyrun.errors import BadInput
from steadyrun.text import token_file, tokenising
from steadyrun.text.records import encoding
from steadyrun.text.records.encoding import Marked
from steadyrun.text.records.layout import ChatLayout
from steadyrun.text.records.reading import RecordTable
from steadyrun.text.records.record import Chat, Record, RecordAccount
from steadyrun.text.records.sets import Records, stored
from steadyrun.text.records.settings import RecordReading
from steadyrun.text.source import Source, covering_tokenizer
from steadyrun.text.token_file import Stretch, TokenFile
from steadyrun.text.tokenizer import Tokenizer, character_tokenizer, with_start

_VERSION = 1  # of the reading and the layout, for the cache
_PIECE = 256  # tokens; text among records is cut into examples of this length
_SEQUENCES_AT_ONCE = 1024


@dataclass(frozen=True)
class RecordSource:
    source: Source
    options: RecordReading
    tables: dict[Path, RecordTable]  # those of its files that hold records

    @classmethod
    def of(cls, source: Source, options: RecordReading) -> Self | None:
        """None if the source holds nothing but text."""
        options = pick(RecordReading, vars(options))
        opened = {path: RecordTable.open(path, options) for path in source.files}
        tables = {path: table for path, table in opened.items() if table}
        has_prompts = any(len(file.prompts) for file in source.encoded)
        return cls(source, options, tables) if tables or has_prompts else None

    def has_chats(self) -> bool:
        """Whether any file begins with one, for a model that has no template."""
        readings = (t.records(RecordAccount(), prefers_chats=False) for t in self.tables.values())
        firsts = (record for reading in readings for record in itertools.islice(reading, 1))
        return any(isinstance(record.versions[0], Chat) for record in firsts)

    def records(self, layout: ChatLayout, limit: int | None = None) -> Records:
        """From the cache, or tokenised into it now. `limit` is the most that the model can see."""
        source, tokenizer = self.source, layout.tokenizer
        if not self.tables and len(source.files) == 1:
            file = source.tokens(tokenizer)
            if file.notes.get("template", layout.template.source) != layout.template.source:
                raise BadInput(
                    f"{file.path} was encoded with another chat template than this run's. "
                    "Give the records themselves, or the same --chat-template as then."
                )
            return Records.of(source.label, file)
        piece = min(limit or _PIECE, _PIECE) if len(self.tables) < len(source.files) else 0
        template = layout.template.source
        parts = [
            (_VERSION, token_file.FORMAT, readers.VERSION),
            readers.digest(source.files),
            [path.name for path in source.files],  # the remarks name them
            (tokenizer.fingerprint, tokenizer.start_ids, sorted(tokenizer.stop_ids)),
            (template, tokenizer.named_tokens, "strftime_now" in template and layout.date, piece),
            dataclasses.asdict(self.options) | {"chat_template": None},
        ]
        file = cache.fetch(
            "tokens",
            files.checksum(json.dumps(parts).encode()),
            lambda path: TokenFile(path).verify(),
            lambda path: self.write(path, layout, piece),
        )
        return Records.of(source.label, file)

    def write(self, path: Path, layout: ChatLayout, piece: int = _PIECE, /, **notes: Any) -> None:
        account, kinds, read = RecordAccount(), dict[str, str](), readers.Account()

        def stretches() -> Iterator[Stretch]:
            with console.progress(f"Tokenising {self.source.label}", None) as advance:
                records = self._encoded(layout, piece, account, kinds, read)
                while some := list(itertools.islice(records, _SEQUENCES_AT_ONCE)):
                    yield _stretch(some)
                    advance(len(some))
            if not kinds:
                reasons = " ".join(account.lines(self.source.label))
                raise BadInput(
                    f"{self.source.label} has no record with an answer to train on. {reasons} Give "
                    "each chat a turn of the assistant, or name the answers with --answer-column."
                )
            notes.update(vars(account), **read.notes, kinds=list(kinds))
            if any(kind.endswith("chat") for kind in kinds):
                notes["template"] = layout.template.source

        token_file.write(path, stretches(), layout.tokenizer, notes)

    def _encoded(
        self,
        layout: ChatLayout,
        piece: int,
        account: RecordAccount,
        kinds: dict[str, str],
        read: readers.Account,
    ) -> Iterator[list[Marked]]:
        """`kinds` gets the kinds of record, each with the place of its first."""
        for path in self.source.files:
            if table := self.tables.get(path):
                for record in table.records(account, prefers_chats=not layout.is_plain):
                    if sequences := encoding.encode(record, layout, account):
                        _add_kind(kinds, _kind(record), record.where)
                        yield sequences
                read.add(table.table.description, table.table.left_out)
                continue
            file = dataclasses.replace(self.source, files=(path,)).tokens(layout.tokenizer)
            own = readers.Account.from_notes(file.notes)
            read.add(next(iter(own.layouts)), own.left_out)
            if len(file.prompts):
                for kind in file.notes.get("kinds", ["completion"]):
                    _add_kind(kinds, kind, str(path))
                yield from stored(file)
            else:
                account.remark(
                    str(path), f"text among records is cut into pieces of {piece} tokens."
                )
                _add_kind(kinds, "text", str(path))
                yield from ([each] for each in _pieces(file, layout.tokenizer, piece))


def covering(
    texts: Sequence[Source], records: Sequence[RecordSource], chat_template: str
) -> Tokenizer:
    """The characters of all the texts, and of all the records as they are laid out."""
    sources = [*texts, *(each.source for each in records)]
    if not records or any(source.encoded for source in sources):
        return covering_tokenizer(sources)
    layout = ChatLayout.choose(chat_template, character_tokenizer("", with_end=True))
    seen, account = set[str](), RecordAccount()
    for each in records:
        for table in each.tables.values():
            for record in table.records(account, prefers_chats=not layout.is_plain):
                for version in record.versions:
                    if isinstance(version, Chat):
                        shown = [p.text for p in layout.passages(record.where, version, account)]
                    else:
                        shown = [version.prompt, version.answer]
                    seen.update(*(text.replace(layout.end_of_text, "") for text in shown))
        others = tuple(path for path in each.source.files if path not in each.tables)
        texts = [*texts, dataclasses.replace(each.source, files=others)]
    for source in texts:
        with source.documents("Reading", readers.Account()) as documents:
            seen |= tokenising.characters_of(documents)[0]
    return character_tokenizer(seen, with_end=True)


def _kind(record: Record) -> str:
    kind = "chat" if isinstance(record.versions[0], Chat) else "completion"
    return f"pair of {kind}" if len(record.versions) == 2 else kind


def _add_kind(kinds: dict[str, str], kind: str, where: str) -> None:
    kinds.setdefault(kind, where)
    first, place = next(iter(kinds.items()))
    if kind.startswith("pair") != first.startswith("pair"):
        this, that = ("is", "is not") if kind.startswith("pair") else ("is not", "is")
        raise BadInput(
            f"{where}: this {this} a preference pair, and {place} {that}. They train in "
            "different ways, so put them in two files, and train on one after the other."
        )


def _pieces(file: TokenFile, tokenizer: Tokenizer, length: int) -> Iterator[Marked]:
    """Each token of a document but its first is trained on in one piece."""
    step = max(length - 1 - len(tokenizer.start_ids), 1)
    for start, stop in itertools.pairwise([0, *file.ends.tolist()]):
        for first in range(start, stop - 1, step):
            own = file.ids[first : min(first + step + 1, stop)].tolist()
            ids = with_start(tokenizer, own)
            yield Marked(np.array(ids), np.arange(len(ids)) > len(ids) - len(own))


def _stretch(records: Sequence[Sequence[Marked]]) -> Stretch:
    ends, prompts, size = list[int](), list[int](), 0
    for sequences in records:
        for number, (ids, trained) in enumerate(sequences):
            prompts += (size + np.flatnonzero(np.diff(trained, prepend=True, append=True))).tolist()
            ends += [size, size + len(ids)] if number else [size + len(ids)]
            size += len(ids)
    tokens = np.concatenate([ids for sequences in records for ids, _ in sequences])
    return Stretch(tokens.astype(np.uint32), ends, prompts)

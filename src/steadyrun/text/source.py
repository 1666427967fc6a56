"""The files of one corpus, and the way from them to its tokens."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from steadyrun import readers
from steadyrun.base import cache, console, files
from steadyrun.base.settings import pick
from steadyrun.errors import BadInput
from steadyrun.readers import Account, Document, Documents, Part, Reading
from steadyrun.readers.account import counted as counted
from steadyrun.readers.formats import extension, is_compressed
from steadyrun.text import cutting, token_file, tokenising
from steadyrun.text.token_file import TokenFile, is_token_file
from steadyrun.text.tokenizer import Tokenizer, character_tokenizer, tokenizer_from_files

CHAR = "char"

_UNPACKED = ("text", "table", "json")  # the kinds of file whose size tells how much text they hold


@dataclass(frozen=True)
class Source:
    label: str  # for messages
    files: tuple[Path, ...]
    options: Reading

    @classmethod
    def find(cls, paths: Sequence[str], options: Reading) -> Self:
        found = readers.find_files(paths)
        return cls(readers.label(paths), tuple(found), pick(Reading, vars(options)))

    @property
    def encoded(self) -> list[TokenFile]:
        """Those of the files that `steadyrun encode` wrote."""
        return [TokenFile(path) for path in self.files if is_token_file(path)]

    def tokens(self, tokenizer: Tokenizer) -> TokenFile:
        """From the cache, or tokenised into it now. A lone encoded file is used where it is."""
        encoded = self._encoded_by(tokenizer)
        if len(encoded) == len(self.files) == 1:
            return encoded[0].verify()
        # A file's extension decides how it is read, but nothing else of its name does.
        readings = [(extension(path), path.suffix.lower()) for path in self.files]
        versions = token_file.FORMAT, readers.VERSION
        parts = [versions, readers.digest(self.files), readings, tokenizer.fingerprint]
        parts.append(tokenizer.start_ids)
        key = files.checksum(json.dumps([*parts, dataclasses.asdict(self.options)]).encode())
        return cache.fetch(
            "tokens",
            key,
            lambda path: TokenFile(path).verify(),
            lambda path: self.write(path, tokenizer),
        )

    def write(self, path: Path, tokenizer: Tokenizer, /, **notes: Any) -> None:
        self._encoded_by(tokenizer)
        account = Account()
        notes |= account.notes
        with self.documents("Tokenising", account) as documents:
            stretches = tokenising.tokenise(self._not_empty(documents), tokenizer)
            token_file.write(path, stretches, tokenizer, notes)

    @contextlib.contextmanager
    def documents(self, doing: str, account: Account) -> Iterator[Iterator[Document]]:
        """Those of every file, under a progress bar. Each file is entered in `account`."""
        is_packed = any(is_compressed(p) or readers.kind(p) not in _UNPACKED for p in self.files)
        total = None if is_packed else sum(path.stat().st_size for path in self.files)

        def watched(parts: Iterable[Part]) -> Iterator[Part]:
            for part in parts:
                text = part.content
                advance(len(text.encode(errors="replace")) if isinstance(text, str) else len(text))
                yield part

        def read() -> Iterator[Document]:
            for documents in map(self._read, self.files):
                yield from (Document(each.where, watched(each.parts)) for each in documents)
                account.add(documents.description, documents.left_out)

        with console.progress(f"{doing} {self.label}", total) as advance:
            yield read()

    def describe(self, tokens: TokenFile) -> str:
        """What was read and what was left out, in a line."""
        amounts = f"{counted(len(tokens.ends), 'document')}, {counted(len(tokens), 'token')}"
        return Account.from_notes(tokens.notes).describe(self.label, amounts)

    def _read(self, path: Path) -> Documents:
        if is_token_file(path):
            return Documents("encoded tokens", lambda: _stored(TokenFile(path).verify()))
        return readers.read_documents(path, self.options)

    def _not_empty(self, documents: Iterator[Document]) -> Iterator[Document]:
        if (first := next(documents, None)) is None:
            raise BadInput(f"{self.label} is empty: it holds no text. Name a file with text in it.")
        return itertools.chain([first], documents)

    def _encoded_by(self, tokenizer: Tokenizer) -> list[TokenFile]:
        for file in (encoded := self.encoded):
            if file.tokenizer != tokenizer.fingerprint:
                raise BadInput(
                    f"{file.path} was encoded with another tokenizer "
                    f"({file.notes.get('tokenizer', 'unnamed')}) than this model's. "
                    "Give the text itself, or encode it again with --tokenizer."
                )
        return encoded


def named_sources(items: Iterable[str], unnamed: str, options: Reading) -> dict[str, Source]:
    """One source for each name among `[NAME=]PATH` items. Those with none share `unnamed`."""
    paths: dict[str, list[str]] = {}
    for name, path in map(readers.named, items):
        paths.setdefault(name or unnamed, []).append(path)
    return {name: Source.find(group, options) for name, group in paths.items()}


def covering_tokenizer(sources: Sequence[Source]) -> Tokenizer:
    """The characters of all `sources`, unless one is a file that brings its own."""
    for file in (file for source in sources for file in source.encoded):
        if "characters" not in file.notes:
            raise BadInput(
                f"{file.path} was encoded with the tokenizer {file.notes.get('tokenizer')}, "
                "not with char. Give the text itself, or leave out --tokenizer."
            )
        return tokenizer_from_files({k: v.encode() for k, v in file.notes["characters"].items()})
    seen, with_end = set[str](), False
    for source in sources:
        with source.documents("Reading", Account()) as documents:
            characters, has_several = tokenising.characters_of(documents)
        seen, with_end = seen | characters, with_end or has_several
    return character_tokenizer(seen, with_end=with_end)


def tokenizer_notes(name: str, tokenizer: Tokenizer) -> Mapping[str, Any]:
    """What lets a later run find the tokenizer of an encoded file."""
    if name != CHAR:
        return {"tokenizer": name}
    return {"tokenizer": name, "characters": {k: v.decode() for k, v in tokenizer.files().items()}}


def _stored(file: TokenFile) -> Iterator[Document]:
    def parts(start: int, stop: int) -> Iterator[Part]:
        for first in range(start, stop, cutting.PIECE):
            last = min(first + cutting.PIECE, stop)
            trained = file.trained(first, last)
            changes = np.flatnonzero(trained[1:] != trained[:-1]) + 1
            for a, b in itertools.pairwise([0, *changes, last - first]):
                yield Part(file.ids[first + a : first + b], bool(trained[a]))

    for start, stop in itertools.pairwise(itertools.chain([0], map(int, file.ends))):
        yield Document(str(file.path), parts(start, stop))

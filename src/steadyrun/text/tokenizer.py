"""Text to token ids and back, from a model's own files. Imports no torch."""

import codecs
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from steadyrun.errors import BadInput
from steadyrun.text.vocabulary import END_OF_TEXT, UNKNOWN, Vocabulary

Ids = npt.NDArray[np.uint32]

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",  # it lists the tokens that end an answer
    "vocab.json",
    "merges.txt",
    "encoder.json",
    "vocab.bpe",
)

_LONGEST_CHARACTER = 4  # in UTF-8 bytes, and so in tokens


class Decoder(Protocol):
    """Turns ids into text one at a time, holding back a character until it is whole."""

    def __call__(self, token: int) -> str: ...

    def flush(self) -> str: ...


class Tokenizer(Protocol):
    """An id that the vocabulary lacks, as a padded model may draw, decodes as U+FFFD."""

    vocab_size: int
    end_id: int | None
    fingerprint: str
    start_ids: tuple[int, ...]  # what transformers puts before a text
    stop_ids: frozenset[int]  # `end_id`, and the others at which generation stops
    added: Mapping[str, int]  # the special tokens
    named_tokens: Mapping[str, str]  # bos_token and its kin, as chat templates know them

    def encode(self, text: str) -> list[int]:
        """Adds no special token. The end-of-text marker in `text` is its one id."""

    def encode_array(self, text: str) -> Ids:
        """`encode` for bulk work: threads may call it side by side."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def stream(self) -> Decoder: ...

    def files(self) -> dict[str, bytes]:
        """The Hugging Face layout, which `AutoTokenizer` loads."""

    def __hash__(self) -> int: ...


def tokenizer_from_files(files: Mapping[str, bytes]) -> Tokenizer:
    """From tokenizer.json, vocab.json with merges.txt, or encoder.json with vocab.bpe."""
    try:
        vocabulary = Vocabulary.read({n: files[n] for n in TOKENIZER_FILES if n in files})
        if vocabulary.is_characters:
            return _Characters(vocabulary)
        if (ranks := vocabulary.byte_ranks()) is not None:
            return _Tiktoken(vocabulary, ranks)
        return _Tokenizers(vocabulary)
    except BadInput:
        raise
    except Exception as error:  # the tokenizers package raises nothing narrower
        raise BadInput(
            f"The tokenizer's files are damaged ({type(error).__name__}: {error}). "
            "Fetch or export the model again."
        ) from None


def character_tokenizer(characters: Iterable[str], *, with_end: bool) -> Tokenizer:
    """One id for each of `characters`, one for all others, and perhaps one for the end of text."""
    return _Characters(Vocabulary.of_characters(characters, with_end=with_end))


def with_start(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """`ids` after the tokenizer's beginning-of-text token, unless they have it."""
    start = list(tokenizer.start_ids)
    return ids if ids[: len(start)] == start else start + ids


def opening_length(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    """How many of the first `ids` are the beginning-of-text token."""
    start = tokenizer.start_ids
    return len(start) if tuple(ids[: len(start)]) == start else 0


def last_tokens(tokenizer: Tokenizer, ids: list[int], count: int) -> list[int]:
    """At most `count` of `ids`: the last ones, after the beginning-of-text token if it is there."""
    kept = opening_length(tokenizer, ids)
    return ids[:kept] + ids[kept:][kept - count :] if count > kept else ids[-count:]


def shared_length(first: npt.NDArray[np.integer], second: npt.NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class _Base:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocab_size = vocabulary.size
        self.end_id = vocabulary.end_id
        self.fingerprint = vocabulary.fingerprint
        self.start_ids, self.stop_ids = vocabulary.start_ids, vocabulary.stop_ids
        self.added: Mapping[str, int] = vocabulary.added
        self.named_tokens: Mapping[str, str] = vocabulary.named_tokens
        self._files = vocabulary.files

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.encode_array(text).tolist()
        return ids

    def encode_array(self, text: str) -> Ids:
        try:
            return self._encode(text)
        except (UnicodeEncodeError, TypeError):  # half a surrogate pair, which JSON allows
            return self._encode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def _encode(self, text: str) -> Ids:
        raise NotImplementedError


class _ByteTable(_Base):
    """A tokenizer in which each id stands for the same bytes wherever it is."""

    def __init__(self, vocabulary: Vocabulary, pieces: Mapping[bytes, int]) -> None:
        super().__init__(vocabulary)
        self._pieces = {token: piece for piece, token in pieces.items()}
        self._pieces |= {token: text.encode() for text, token in vocabulary.added.items()}

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._piece, ids)).decode(errors="replace")

    def stream(self) -> Decoder:
        return _ByteDecoder(self._piece)

    def _piece(self, token: int) -> bytes:
        return self._pieces.get(int(token)) or UNKNOWN.encode()


class _Tiktoken(_ByteTable):
    _WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

    def __init__(self, vocabulary: Vocabulary, ranks: dict[bytes, int]) -> None:
        import tiktoken

        super().__init__(vocabulary, ranks)
        self._encoding = tiktoken.Encoding(
            self.fingerprint,
            pat_str=self._WORDS,
            mergeable_ranks=ranks,
            special_tokens=vocabulary.added,
        )

    def _encode(self, text: str) -> Ids:
        return self._encoding.encode_to_numpy(text, allowed_special="all", disallowed_special=())


class _Characters(_ByteTable):
    def __init__(self, vocabulary: Vocabulary) -> None:
        known = {text: token for text, token in vocabulary.ids.items() if len(text) == 1}
        super().__init__(vocabulary, {text.encode(): token for text, token in known.items()})
        # The last entry serves every code point beyond the table.
        self._table = np.full(max(map(ord, known)) + 2, known[UNKNOWN], np.uint32)
        self._table[list(map(ord, known))] = list(known.values())

    def _encode(self, text: str) -> Ids:
        if self.end_id is None:
            return self._look_up(text)
        end = np.array([self.end_id], np.uint32)
        runs = [ids for run in text.split(END_OF_TEXT) for ids in (self._look_up(run), end)]
        return np.concatenate(runs[:-1])

    def _look_up(self, text: str) -> Ids:
        return self._table.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")


class _Tokenizers(_Base):
    def __init__(self, vocabulary: Vocabulary) -> None:
        import tokenizers

        super().__init__(vocabulary)
        self._backend: Any = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.spec))
        self._known = {*vocabulary.ids.values(), *vocabulary.added.values()}

    def decode(self, ids: Sequence[int]) -> str:
        runs: list[list[int]] = [[]]
        for token in map(int, ids):
            if token in self._known:
                runs[-1].append(token)
            else:
                runs.append([])
        return UNKNOWN.join(self._backend.decode(run, skip_special_tokens=False) for run in runs)

    def stream(self) -> Decoder:
        return _WindowDecoder(self.decode)

    def _encode(self, text: str) -> Ids:
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32)


class _ByteDecoder:
    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, token: int) -> str:
        return self._utf8.decode(self._piece(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _WindowDecoder:
    """Decodes each token after those last shown, since its spacing may depend on them."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._shown: list[int] = []
        self._held: list[int] = []

    def __call__(self, token: int) -> str:
        self._held.append(token)
        text = self._text(self._held)
        if not text.endswith(UNKNOWN):
            return self.flush()
        # Bytes that never make a character must not be held for ever.
        old, recent = self._held[:-_LONGEST_CHARACTER], self._held[-_LONGEST_CHARACTER:]
        if old and self._text(old) + self._decode(recent) == text:
            text = self._text(old)
            self._shown, self._held = [], recent
            return text
        return ""

    def flush(self) -> str:
        text = self._text(self._held)
        if self._held:
            self._shown, self._held = self._held, []
        return text

    def _text(self, ids: list[int]) -> str:
        return self._decode(self._shown + ids)[len(self._decode(self._shown)) :]

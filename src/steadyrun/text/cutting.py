"""Cut a stream of text into bounded pieces that give the same tokens as the whole."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from steadyrun.text.tokenizer import Ids, Tokenizer

PIECE = 1 << 18  # characters

_WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)\s")
_REACH = 128  # characters on either side of a cut, which hold any marker or token that spans it
_SEARCH = 2048  # characters in which a word's end is sought
_TRIES = 16
_UNSETTLED = 64  # the last tokens of a piece, which more text may still change


@dataclass(frozen=True, slots=True)
class Cut:
    text: str
    # What came before. Some tokenizers treat the start of a text apart, adding a space to it.
    lead: str = ""

    def encode(self, tokenizer: Tokenizer) -> Ids:
        ids = tokenizer.encode_array(self.lead + self.text)
        return ids[len(tokenizer.encode_array(self.lead)) :] if self.lead else ids


def cut(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Cut | Ids]:
    """The pieces of `texts` joined. One that had to be tokenised to find its end comes as ids."""
    held, lead = "", ""
    for text in texts:
        held += text
        start = 0
        while len(held) - start > PIECE + _REACH:
            if end := _word_end(held, start + PIECE, tokenizer):
                yield Cut(held[start:end], lead)
                start, lead = end, held[end - _REACH : end]
            else:
                ids, used, lead = _settled(Cut(held[start : start + PIECE], lead), tokenizer)
                yield ids
                start += used
        held = held[start:]
    if held:
        yield Cut(held, lead)


def _word_end(text: str, limit: int, tokenizer: Tokenizer) -> int | None:
    """The end of a word near `limit`, where the text that follows changes no earlier token."""
    for match in itertools.islice(_WORD_END.finditer(text, limit - _SEARCH, limit), _TRIES):
        at = match.start()
        before = tokenizer.encode(text[at - _REACH : at])
        if tokenizer.encode(text[at - _REACH : at + _REACH])[: len(before)] == before:
            return at
    return None


def _settled(piece: Cut, tokenizer: Tokenizer) -> tuple[Ids, int, str]:
    """For text with no words: all but its last tokens, their characters, and the next lead."""
    ids = piece.encode(tokenizer)
    for count in range(_UNSETTLED, min(2 * _UNSETTLED, len(ids) // 2)):
        last = ids[-count:].tolist()
        rest = tokenizer.decode(last)
        if piece.text.endswith(rest):
            for lead in ("", tokenizer.decode(ids[-2 * count : -count].tolist())):
                if Cut(rest, lead).encode(tokenizer).tolist() == last:
                    return ids[:-count], len(piece.text) - len(rest), lead
    return ids, len(piece.text), ""  # the tokenizer loses text, so no place can be proved safe

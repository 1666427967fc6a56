"""The prompt, given as text or in a file that is read again at each reset. Imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from steadyrun.base import console, decoding
from steadyrun.errors import BadInput
from steadyrun.readers import read_text

if TYPE_CHECKING:
    from steadyrun.text.tokenizer import Tokenizer

_LONGEST_TOKEN = 256  # characters; bounds how much of a huge prompt is tokenised


def read_end(path: str, length: int) -> str:
    """The last `length` characters of a prompt file."""
    text = ""
    try:
        for piece in read_text(path):
            text = (text + piece)[-length:]
    except BadInput as error:
        cause = decoding.cause(error)
        raise BadInput(f"{cause}. Give --prompt-file a text file, best in UTF-8.") from None
    return text


class Prompt:
    """`ids` is the end of `text` that fits in a window of `size` tokens, and is never empty."""

    def __init__(self, tokenizer: Tokenizer, text: str, path: str | None, size: int) -> None:
        if text and path is not None:
            raise BadInput("Give --prompt or --prompt-file, not both.")
        self._tokenizer, self._path, self._size = tokenizer, path, size
        self._longest = size * _LONGEST_TOKEN
        self._is_readable = True
        self._take(text if path is None else read_end(path, self._longest))

    def read_again(self) -> None:
        if self._path is None:
            return
        try:
            text, self._is_readable = read_end(self._path, self._longest), True
        except BadInput as error:  # an editor may be replacing the file just now
            if self._is_readable:
                console.warn(f"{error} Going on with the last prompt.")
            text, self._is_readable = self.text, False
        if text != self.text:
            self._take(text)

    def _take(self, text: str) -> None:
        ids = self._tokenizer.encode(text[-self._longest :])
        if len(ids) > self._size:
            console.warn(f"The prompt was cut to its last {self._size:,} tokens to fit the window.")
        end = self._tokenizer.end_id
        self.text = text
        self.ids = ids[-self._size :] or (self._tokenizer.encode("\n") if end is None else [end])

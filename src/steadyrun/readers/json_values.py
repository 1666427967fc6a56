"""JSON, one value at a time, with line numbers and limits."""

import json
import re
from collections.abc import Iterator
from typing import Any

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.raw import AnyPath
from steadyrun.readers.text import read_text

_DECODER = json.JSONDecoder()
_SPACE = re.compile("[ \t\n\ufeff]*")  # files joined end to end keep their byte-order marks
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LOOKAHEAD = 32  # a number, an escape or a keyword this near the end of a piece may be cut


class Scanner:
    """Steps through the outer lists and objects of a file, and decodes what is in them."""

    def __init__(self, path: AnyPath, encoding: str) -> None:
        self.line = 1
        self._path = path
        self._pieces = read_text(path, encoding)
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Move to the next character that is not a space, and return it; "" at the end."""
        while True:
            spaces = _SPACE.match(self._text, self._at)
            assert spaces
            self._move(spaces.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self, *, is_line: bool = False) -> Any:
        """Decode the next value. The fault in a broken line may show only in a later one."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if not (self._near_end(end) and self._read_more()):
                    break
            except json.JSONDecodeError as error:
                is_cut = self._near_end(error.pos) or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    if not is_line:
                        self._move(error.pos)
                    raise self.broken(error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise self._too_deep() from None
            except BadInput:
                raise
            except ValueError:
                raise self.broken("a number has thousands of digits") from None
        source = self._text[self._at : end]
        if len(source) > limits.RECORD:
            raise self._too_long()
        if source.count("[") + source.count("{") > limits.NESTING and _is_too_deep(value):
            raise self._too_deep()
        self._move(end)
        return mended(value) if _ESCAPED_SURROGATE.search(source) else value

    def items(self) -> Iterator[tuple[int, Any]]:
        """The line and the value of each item of the list that comes next."""
        for _ in self._members("]"):
            yield self.line, self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads the value after each."""
        for _ in self._members("}"):
            if self.peek() != '"':
                raise self.broken("expecting a name in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def broken(self, reason: str) -> BadInput:
        return BadInput(f"{self._path}:{self.line}: this is not valid JSON ({reason}). Mend it.")

    def _members(self, closer: str) -> Iterator[None]:
        self._at += 1
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",")
        self._at += 1

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self.broken(f"expecting {character!r}" if found else "the file is cut short")
        self._at += 1

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _near_end(self, position: int) -> bool:
        return len(self._text) - position < _LOOKAHEAD

    def _read_more(self) -> bool:
        """At least double the text in hand, so that a long value is decoded only a few times."""
        held = len(self._text) - self._at
        if held > limits.RECORD + _LOOKAHEAD:
            raise self._too_long()
        pieces, length = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            length += len(piece)
            if length > min(held, limits.RECORD - held):
                break
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)

    def _too_long(self) -> BadInput:
        return limits.too_long(f"{self._path}:{self.line}", "JSON value")

    def _too_deep(self) -> BadInput:
        return BadInput(
            f"{self._path}:{self.line}: this JSON is nested deeper than the limit of "
            f"{limits.NESTING} levels. Flatten it."
        )


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def mended(value: Any) -> Any:
    """`value` with U+FFFD for each half of an emoji, which no encoder would take."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [mended(item) for item in value]
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return value

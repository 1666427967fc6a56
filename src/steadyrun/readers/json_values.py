"""JSON values: by `json`, and by `ijson` where a document is too large to hold."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.text import read_lines, read_text

NESTED = frozenset({dict, list})

_DECODER = json.JSONDecoder()
_START = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Python writes NaN, Infinity, numbers past 64 bits and halves of emoji, which ijson does not read.
_TOKEN = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity|(?<![\d.])-?\d{19,}+(?![.eE])')
_ESCAPE = re.compile(rb"(\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\u[dD][89a-fA-F]..")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
# ijson's memory grows with the square of the depth, so it gets a little text at a time.
_SLICE, _OPEN_BRACKETS = 1 << 14, 4000


def parse(path: Path, text: str, line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each value in `text`, which starts on `line`, and the line on which the value starts."""
    start = end = 0
    while found := _START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
            yield line, mended(value) if _SURROGATE_ESCAPE.search(text, start, end) else value
        except RecursionError:
            raise _too_deep(f"{path}:{line}") from None
        except ValueError as error:
            line += text.count("\n", start, getattr(error, "pos", start))
            reason = getattr(error, "msg", "a number has thousands of digits").removesuffix(" at")
            raise BadInput(f"{path}:{line}: this is not valid JSON ({reason}). Mend it.") from None


def parse_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """A blank line gives None."""
    for number, line in read_lines(path, encoding):
        try:  # the usual line, at half the cost
            value, end = _DECODER.raw_decode(line) if line else (None, 0)
        except (ValueError, RecursionError):
            value, end = None, 0
        if end == len(line) and not _SURROGATE_ESCAPE.search(line):
            yield number, value
        else:
            yield from list(parse(path, line, number)) or [(number, None)]


def stream(path: Path, encoding: str, prefix: str | None) -> Iterator[Any]:
    """The values at ijson's `prefix`; with None, its events."""
    import ijson

    # Under any other prefix, a second value would be passed over in silence.
    found, options = ijson.sendable_list(), {"use_float": True, "multiple_values": not prefix}
    if prefix is None:
        parser = ijson.basic_parse_coro(found, **options)
    else:
        parser = ijson.items_coro(found, prefix, **options)
    held = depth = 0
    try:
        for data in _slices(path, encoding):
            parser.send(data)
            held = 0 if found else held + len(data.decode(errors="ignore"))
            depth = 0 if found else depth + _opened(data)
            if depth > _OPEN_BRACKETS:
                raise _too_deep(str(path))
            if held > limits.RECORD:
                raise limits.too_long(str(path), "JSON value")
            yield from found
            found.clear()
        parser.close()
    except ijson.JSONError as error:
        reason = " ".join(str(error).split())[:160]
        raise BadInput(f"{path} is not valid JSON ({reason}). Mend it.") from None
    yield from found


def check_depth(where: str, record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(limits.NESTING):
        children = (each.values() if type(each) is dict else each for each in level)
        if not (level := [c for c in chain.from_iterable(children) if type(c) in NESTED]):
            return
    raise _too_deep(where)


def _too_deep(where: str) -> BadInput:
    return BadInput(
        f"{where}: this is nested past the limit of {limits.NESTING} levels. Flatten it."
    )


def mended(value: Any) -> Any:
    """`value` with U+FFFD for each half of an emoji, which no encoder would take."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [mended(item) for item in value]
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return value


def _opened(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{") - data.count(b"]") - data.count(b"}")


def _slices(path: Path, encoding: str) -> Iterator[bytes]:
    text = bare = ""  # what is yet to be sent; and the same, with its escaped quotes masked
    for piece in read_text(path, encoding):
        text, bare = text + piece, re.sub(r'\\[\\"]', "__", bare + piece)
        quote = bare.rfind('"')  # the cut falls outside any string or number
        end = quote if bare.count('"') % 2 else max(quote, bare.rfind(",")) + 1
        yield from _strict(text[:end].encode())
        text, bare = text[end:], bare[end:]
        if len(text) > limits.RECORD:
            raise limits.too_long(str(path), "JSON value")
    yield from _strict(text.encode())


def _strict(data: bytes) -> Iterator[bytes]:
    """NaN becomes null, and the other numbers that ijson does not read become text."""

    def spelled(match: re.Match[bytes]) -> bytes:
        return match[1] or (b"null" if match[0] == b"NaN" else b'"%s"' % match[0])

    if b"NaN" in data or b"Infinity" in data or b"0" * 19 in data.translate(_DIGITS_TO_ZERO):
        data = _TOKEN.sub(spelled, data)
    if re.search(rb"\\u[dD]", data):
        data = _ESCAPE.sub(lambda match: match[1] or rb"\ufffd", data)
    # ijson reads a string again for each slice of it, so a long one, which comes first, goes whole.
    start = first.end() if (first := _TOKEN.match(data)) else 0
    slices = (data[at : at + _SLICE] for at in range(start, len(data), _SLICE))
    return filter(None, chain([data[:start]], slices))

"""JSON values: by `json`, and by `ijson` where a document is too large to hold."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.text import read_lines, read_text

_DECODER = json.JSONDecoder()
_NESTED = frozenset({dict, list})
_START = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Python writes NaN and halves of emoji. `json` reads both, and `ijson` neither.
_NAN = re.compile(r'(\w": ?)NaN')
_ESCAPE = re.compile(r"\\(?:(\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|u[dD][89a-fA-F]\w\w)")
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
            raise too_deep(f"{path}:{line}") from None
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

    found, options = ijson.sendable_list(), {"use_float": True, "multiple_values": True}
    if prefix is None:
        parser = ijson.basic_parse_coro(found, **options)
    else:
        parser = ijson.items_coro(found, prefix, **options)
    held = depth = 0
    try:
        for text in _slices(path, encoding):
            parser.send(text.encode())
            held, depth = (0, 0) if found else (held + len(text), depth + _opened(text))
            if depth > _OPEN_BRACKETS:
                raise too_deep(str(path))
            if held > limits.RECORD:
                raise limits.too_long(str(path), "JSON value")
            yield from found
            found.clear()
        parser.close()
    except ijson.JSONError as error:
        reason = " ".join(str(error).split())[:160]
        raise BadInput(f"{path} is not valid JSON ({reason}). Mend it.") from None
    yield from found


def is_too_deep(record: dict[str, Any]) -> bool:
    level: Iterable[Any] = record.values()
    for _ in range(limits.NESTING):
        if _NESTED.isdisjoint(map(type, level)):
            return False
        parents = (each for each in level if type(each) in _NESTED)
        level = [c for each in parents for c in (each.values() if type(each) is dict else each)]
    return True


def too_deep(where: str) -> BadInput:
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


def _opened(text: str) -> int:
    return text.count("[") + text.count("{") - text.count("]") - text.count("}")


def _slices(path: Path, encoding: str) -> Iterator[str]:
    rest = ""
    for piece in read_text(path, encoding):
        text, comma, rest = (rest + piece).rpartition(",")  # no escape or NaN is cut in two
        if len(rest) > limits.RECORD:
            raise limits.too_long(str(path), "JSON value")
        yield from _strict(text + comma)
    yield from _strict(rest)


def _strict(text: str) -> Iterator[str]:
    text = _NAN.sub(r"\1null", text) if "NaN" in text else text
    if _SURROGATE_ESCAPE.search(text):
        text = _ESCAPE.sub(lambda match: match[0] if match[1] else "\ufffd", text)
    return (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))

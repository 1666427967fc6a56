"""Records in JSON: one per line, in a list, in a list within an object, or in columns."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from steadyrun.base import decoding
from steadyrun.errors import BadInput
from steadyrun.readers import json_values, limits
from steadyrun.readers.dialogue import CHAT_NAMES, is_turn
from steadyrun.readers.formats import extension
from steadyrun.readers.tables.frames import frame_records, is_frame
from steadyrun.readers.tables.table import Row, Table, plain_name

_LIST_NAMES = ("data", "records", "rows", "items", "examples", "documents", "results")

_Values = Callable[[], Iterable[tuple[int, Any]]]  # each with its line, or its number in a list


def open_json(path: Path, encoding: str) -> Table:
    layout, values = _values(path, encoding)

    # A key is the column that was first spelled like it, unless one record has both spellings.
    column_of: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, value in limits.filled(path, values(), bool):
        cells = value if type(value) is dict else _cells(path, line, value)
        if not cells.keys() <= column_of.keys():
            for key in islice(cells, limits.KEYS + 1):
                first = spellings.setdefault(plain_name(key), key)
                column_of.setdefault(key, key if first in cells else first)
            if len(column_of) > limits.KEYS:
                raise BadInput(f"{path}:{line}: this passes the limit of {limits.KEYS:,} keys.")
        if not json_values.NESTED.isdisjoint(map(type, cells.values())):
            json_values.check_depth(f"{path}:{line}", cells)
    if not (columns := dict.fromkeys(column_of.values())):
        raise BadInput(f"{path} holds no records. Name a file with data in it.")

    def rows() -> Iterator[Row]:
        for line, value in values():
            cells = value if type(value) is dict else _cells(path, line, value)
            if cells.keys() == columns.keys():
                yield Row(path, line, cells)
            elif cells:
                respelled = {column_of.get(key, key): cell for key, cell in cells.items()}
                yield Row(path, line, columns | respelled)

    return Table(path, tuple(columns), True, f"{decoding.encoding_name(encoding)}, {layout}", rows)


def _cells(path: Path, line: int, value: Any) -> dict[str, Any]:
    if isinstance(value, str | None):
        return {} if value is None else {"text": value}
    if not isinstance(value, list):
        raise BadInput(f"{path}:{line}: a record must be an object or text, not {value!r:.40}.")
    if value and is_turn(value[0]):
        return {"messages": value}
    return {str(number): cell for number, cell in enumerate(value[: limits.KEYS + 1], 1)}


def _values(path: Path, encoding: str) -> tuple[str, _Values]:
    """The layout in words, and what reads the values that are records."""
    pieces = decoding.read_text(path, encoding)
    text, is_json = next(pieces, ""), extension(path) == ".json"
    start = text.lstrip("\ufeff \t\n")
    if _has_lines(start, is_json):
        return "JSON Lines", lambda: json_values.parse_lines(path, encoding)
    while len(text) <= limits.WHOLE and (piece := next(pieces, "")):
        text += piece
    stream = functools.partial(json_values.stream, path, encoding)
    whole = list(json_values.parse(path, text)) if len(text) <= limits.WHOLE else None

    def items(key: str | None) -> Iterable[tuple[int, Any]]:
        if whole is None:
            return enumerate(stream("item" if key is None else f"{key}.item"), 1)
        lists = [value if key is None else value[key] for _, value in whole]
        if not all(isinstance(each, list) for each in lists):
            raise BadInput(f"{path} is not valid JSON (more follows the list). Mend it.")
        return enumerate((item for each in lists for item in each), 1)

    if start.startswith("["):
        return "JSON list", lambda: items(None)
    outer = _outline(stream(None)) if whole is None else whole[0][1] if len(whole) == 1 else None
    if is_json and isinstance(outer, dict):
        if is_frame(outer) and (frame := frame_records(outer if whole else next(stream("")))):
            return "JSON in columns", lambda: enumerate(frame, 1)
        if (key := _wrapping_key(path, outer)) is not None:
            return f"JSON, the list {key[:40]!r}", lambda: items(key)
    return "JSON Lines", lambda: enumerate(stream(""), 1) if whole is None else whole


def _has_lines(start: str, is_json: bool) -> bool:
    first, _, rest = start.partition("\n")
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(first)
        if rest.strip():
            return True
    return not (is_json or first.startswith("[") or first.strip() == "{")


def _outline(events: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """A large object with stand-ins for its members and their first items; None if more follows."""
    outline: dict[str, Any] = {}
    depth, key = 0, ""
    for event, value in events:
        depth -= event in ("end_map", "end_array")
        if depth == 0 and outline and event != "end_map":
            return None
        if depth == 1 and event == "map_key":
            key = value
        elif depth == 1 and not event.startswith("end"):
            outline[key] = {"start_map": {}, "start_array": []}.get(event, value)
        elif depth == 2 and outline.get(key) == []:
            outline[key] = [{"start_map": {}, "start_array": []}.get(event, value)]
        depth += event in ("start_map", "start_array")
    return outline


def _wrapping_key(path: Path, members: dict[str, Any]) -> str | None:
    """The key of the records, if the object stands around them and is not itself a record."""
    lists = {key: value[0] for key, value in members.items() if isinstance(value, list) and value}
    texts = {plain_name(key) for key, value in members.items() if isinstance(value, str)}
    chats = {plain_name(key) for key, first in lists.items() if is_turn(first)}
    if texts & {"text", "content", "body", "prompt"} or chats & {*CHAT_NAMES, "prompt"}:
        return None
    usual = [key for key in lists if plain_name(key) in _LIST_NAMES]
    of_objects = [key for key, first in lists.items() if isinstance(first, dict)]
    of_texts = [key for key, first in lists.items() if isinstance(first, str)]
    if len(candidates := usual or of_objects or of_texts) > 1:
        raise BadInput(
            f"{path}: this object holds several lists ({', '.join(candidates)[:200]}). "
            "Save the records to read as a file of their own."
        )
    return candidates[0] if candidates else None

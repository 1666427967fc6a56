"""Records in JSON: one per line, in a list, or in a list within an object."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadyrun.errors import BadInput
from steadyrun.readers.charsets import encoding_name
from steadyrun.readers.dialogue import CHAT_NAMES, is_turn
from steadyrun.readers.json_values import Scanner
from steadyrun.readers.paths import extension
from steadyrun.readers.tables.table import Row, Table, plain_name, take_sample

_LIST_NAMES = ("data", "records", "rows", "items", "examples", "documents", "results")


def open_json(path: Path, encoding: str) -> Table:
    def scan() -> Scanner:
        return Scanner(path, encoding)

    opener = scan().peek()
    may_wrap = opener == "{" and extension(path) == ".json"
    wrapper = _wrapping_key(path, scan()) if may_wrap else None
    is_list = opener == "[" and not _has_lists_as_lines(scan())

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        scanner = scan()
        if wrapper is not None:
            values = _wrapped(scanner, wrapper)
        else:
            values = _listed(scanner) if is_list else _lines(scanner)
        for line, value in values:
            if cells := _cells(f"{path}:{line}", value):
                yield line, cells

    sample = take_sample(records(), lambda record: len(str(record)))
    if not sample:
        raise BadInput(f"{path} holds no records. Name a file with data in it.")
    spellings: dict[str, str] = {}
    for _, cells in sample:
        for key in cells:
            spellings.setdefault(plain_name(key), key)
    columns = dict.fromkeys([*sample[0][1], *spellings.values()])

    def rows() -> Iterator[Row]:
        for line, cells in records():
            if cells.keys() != columns.keys():
                respelled = {spellings.get(plain_name(key), key): cells[key] for key in cells}
                cells = columns | respelled | {key: cells[key] for key in cells if key in columns}
            yield Row(path, line, cells)

    if wrapper is not None:
        layout = f"JSON, the list {wrapper[:40]!r}"
    else:
        layout = "JSON list" if is_list else "JSON Lines"
    return Table(path, tuple(columns), True, f"{encoding_name(encoding)}, {layout}", rows)


def _cells(where: str, value: Any) -> dict[str, Any] | None:
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, list):
        raise BadInput(f"{where}: a record must be an object or a string, not {value!r:.40}.")
    if value and is_turn(value[0]):
        return {"messages": value}
    return {str(number): cell for number, cell in enumerate(value, 1)}


def _lines(scanner: Scanner) -> Iterator[tuple[int, Any]]:
    while scanner.peek():
        yield scanner.line, scanner.value(is_line=True)


def _listed(scanner: Scanner) -> Iterator[tuple[int, Any]]:
    while scanner.peek() == "[":
        yield from scanner.items()
    if scanner.peek():
        raise scanner.broken("more follows the list")


def _wrapped(scanner: Scanner, wrapper: str) -> Iterator[tuple[int, Any]]:
    scanner.peek()
    for key in scanner.keys():  # noqa: SIM118 (not a dict)
        if key == wrapper and scanner.peek() == "[":
            yield from scanner.items()
        else:
            _skip(scanner)


def _skip(scanner: Scanner) -> Any:
    """Pass a value, a list item by item. Return it, or a list of the first item alone."""
    if scanner.peek() != "[":
        return scanner.value()
    first: list[Any] = []
    for _, item in scanner.items():
        first = first or [item]
    return first


def _has_lists_as_lines(scanner: Scanner) -> bool:
    """Whether the first list is one record of many: it has one line, and more follows."""
    line = scanner.peek() and scanner.line
    return all(at == line for at, _ in scanner.items()) and bool(scanner.peek())


def _wrapping_key(path: Path, scanner: Scanner) -> str | None:
    """The key of the records, if the file is one object around them and not itself a record."""
    line = scanner.peek() and scanner.line
    members = {key: _skip(scanner) for key in scanner.keys()}  # noqa: SIM118 (not a dict)
    if scanner.peek():
        return None
    lists = {key: value[0] for key, value in members.items() if isinstance(value, list) and value}
    texts = {plain_name(key) for key, value in members.items() if isinstance(value, str)}
    if texts & {"text", "content", "body", "prompt"} or any(
        is_turn(first) and plain_name(key) in (*CHAT_NAMES, "prompt")
        for key, first in lists.items()
    ):
        return None
    usual = [key for key in lists if plain_name(key) in _LIST_NAMES]
    of_objects = [key for key, first in lists.items() if isinstance(first, dict)]
    of_texts = [key for key, first in lists.items() if isinstance(first, str)]
    candidates = usual or of_objects or of_texts
    if len(candidates) > 1:
        raise BadInput(
            f"{path}:{line}: this object holds several lists ({', '.join(candidates)[:200]}). "
            "Save the records to read as a file of their own."
        )
    return candidates[0] if candidates else None

"""What pandas writes: JSON in columns, and lists or objects within the cells of a CSV file."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from steadyrun.readers.json_values import mended
from steadyrun.readers.tables.header import USUAL_NAMES
from steadyrun.readers.tables.table import column_names, plain_name

_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[][{}():,=]|[^][{}():,='"\s]+""")
_LONGEST_LITERAL = 1_000_000  # tokens; Python's parser needs about a kilobyte for each


def is_frame(members: dict[str, Any]) -> bool:
    """Whether an object may be a table that is not a list of records."""
    values = list(members.values())
    if members.keys() - {"index"} == {"columns", "data"}:
        return all(isinstance(value, list) for value in values)
    are_lists = all(isinstance(v, list) and v and not isinstance(v[0], dict) for v in values)
    return (are_lists and len(values) > 1) or all(isinstance(value, dict) for value in values)


def frame_records(members: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of `to_json` in the orients columns, index and split, or of `to_dict("list")`."""
    values = list(members.values())
    if not values:
        return None
    if isinstance(values[0], dict):
        index = dict.fromkeys(key for value in values for key in value)
        is_numbered = all(map(str.isdecimal, index)) and not all(map(str.isdecimal, members))
        if not is_numbered and USUAL_NAMES.isdisjoint(map(plain_name, members)):
            return values
        if len(index) * len(values) > 10 * sum(map(len, values)):
            return None  # columns would share their index
        return [{name: cells.get(key) for name, cells in members.items()} for key in index]
    if members.keys() - {"index"} == {"columns", "data"}:
        names, rows = column_names(list(map(str, members["columns"]))), members["data"]
    elif len(set(map(len, values))) == 1:
        names, rows = tuple(members), list(map(list, zip(*values, strict=True)))
    else:
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    return [dict(zip(names, row, strict=True)) for row in rows]


def nested(cell: Any) -> Any:
    """The list or object that a cell spells, in JSON or as Python and NumPy print it; else `cell`.

    Nothing is run: only literals are read.
    """
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for read in (json.loads, _literal):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                return mended(read(cell))
    return cell


def _literal(text: str) -> Any:
    tokens, source = _TOKEN.findall(text), [""]
    if len(tokens) > _LONGEST_LITERAL or _TOKEN.sub("", text).strip():
        raise ValueError
    for token in tokens:
        # NumPy prints no commas, and Python would join two strings into one.
        if source[-1] not in "[{(:,=" and token not in "]}():,=":
            source.append(",")
        source.append(token)
    with warnings.catch_warnings(action="ignore"):  # about unknown escapes
        return _value(ast.parse("".join(source), mode="eval").body)


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Dict(keys, values):
            return {str(_value(k)): _value(v) for k, v in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [inner]):
            return _value(inner)
        case ast.Name("nan"):
            return None
        case ast.Constant(str() | int() | float() | None) | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError  # such as the "..." of an array that NumPy has shortened

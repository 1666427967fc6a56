"""Cells as text, and how the turns of a chat are recognised."""

import contextlib
from typing import Any

from steadyrun.errors import BadInput

CHAT_NAMES = ("messages", "conversations", "conversation")


def as_text(where: str, name: str, cell: Any) -> str:
    """A cell as text, with the line ends that a file's text would have."""
    if cell is None or cell != cell:  # pandas writes NaN for a missing text
        return ""
    if isinstance(cell, bytes):  # older Parquet writers do not mark their strings
        with contextlib.suppress(UnicodeError):
            cell = cell.decode()
    if not isinstance(cell, (str, int, float)):
        raise BadInput(
            f"{where}: {name!r} holds {cell!r:.60}, which is not text. "
            "Mend the record, or name another column with --text-column."
        )
    text = str(cell)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def is_turn(value: Any) -> bool:
    keys = {str(key).lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})

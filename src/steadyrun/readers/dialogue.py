"""Prompts with completions, and chats, as parts of which only the answers are trained on."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from steadyrun.errors import BadInput
from steadyrun.readers.json_values import mended
from steadyrun.readers.parts import Part

CHAT_NAMES = ("messages", "conversations", "conversation")

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "System"),
    **dict.fromkeys(("user", "human", "prompter"), "User"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "Assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "Tool"),
}


def as_text(where: str, name: str, cell: Any) -> str:
    """A cell as text, with the line ends that a file's text would have."""
    if cell is None or cell != cell:  # pandas writes NaN for a missing text
        return ""
    if isinstance(cell, bytes):  # older Parquet writers do not mark their strings
        with contextlib.suppress(UnicodeError):
            cell = cell.decode()
    if not isinstance(cell, str | int | float):
        raise BadInput(
            f"{where}: {name!r} holds {cell!r:.60}, which is not text. "
            "Mend the record, or name another column with --text-column."
        )
    text = str(cell)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def is_turn(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value"})


def as_turns(cell: Any) -> list[dict[str, Any]] | None:
    """The turns of a chat, if the cell holds one. In CSV it is written as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            cell = mended(json.loads(cell))
    if isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell):
        return cell
    return None


def chat_parts(where: str, turns: list[dict[str, Any]]) -> Iterator[Part]:
    """Each turn as "Speaker: text" and a line break. The model learns to end its own turn."""
    prompt = ""
    for turn in turns:
        fields = {key.lower(): value for key, value in turn.items() if value is not None}
        role = fields.get("role", fields.get("from"))
        speaker = _SPEAKERS.get(str(role).strip().lower())
        if speaker is None:
            raise BadInput(
                f"{where}: a turn has the role {role!r:.40}. Use system, user, assistant or tool."
            )
        if not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
            raise BadInput(f"{where}: a turn of the {role} has no 'content'. Mend the record.")
        text = _content(where, fields.get("content", fields.get("value")))
        if not text.strip():
            continue
        if speaker == "Assistant" and fields.get("weight") != 0:
            # The space goes with the answer, as tokenizers join it to the next word.
            yield Part(f"{prompt}{speaker}:", trained=False)
            yield Part(f" {text}\n")
            prompt = ""
        else:
            prompt += f"{speaker}: {text}\n"


def _content(where: str, content: Any) -> str:
    blocks = content if isinstance(content, list) else [content]
    texts = (block.get("text", block) if isinstance(block, dict) else block for block in blocks)
    return "\n".join(as_text(where, "content", text) for text in texts)

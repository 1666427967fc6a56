"""The turns of a chat, in any of the usual spellings, as the messages that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from steadyrun.errors import BadInput
from steadyrun.readers import as_text, nested

Message = dict[str, Any]

REASONING = "reasoning_content"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_SPELLINGS = {
    "from": "role",
    "value": "content",
    "function_call": "tool_calls",
    **dict.fromkeys(("reasoning", "thinking"), REASONING),
}


def as_turns(cell: Any) -> list[dict[str, Any]] | None:
    """The turns of a chat, if the cell holds one."""
    cell = nested(cell)
    if isinstance(cell, list) and cell and all(isinstance(turn, dict) for turn in cell):
        return cell
    return None


def read_message(where: str, turn: Mapping[str, Any]) -> Message:
    """A turn with `role`, `content` as text, and whatever else it has."""
    keys = {key: _SPELLINGS.get(str(key).lower(), str(key).lower()) for key in turn}
    message = {keys[key]: value for key, value in turn.items() if value not in (None, [])}
    if "role" not in message:
        raise BadInput(f"{where}: a turn has no 'role'. Give it system, user, assistant or tool.")
    if (role := _ROLES.get(str(message["role"]).strip().lower())) is None:
        raise BadInput(
            f"{where}: a turn has the role {message['role']!r:.40}. "
            "Use system, user, assistant or tool."
        )
    if not message.keys() & {"content", "tool_calls", REASONING}:
        raise BadInput(f"{where}: a turn of the {role} has no 'content'. Mend the record.")
    content = message.get("content")
    if role == "call":
        role, content, message["tool_calls"] = "assistant", "", content
    elif role == "tool" and isinstance(content, dict | list) and not _are_blocks(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    texts, thoughts = _blocks(where, content)
    thoughts += [as_text(where, REASONING, message.pop(REASONING, None))]
    if reasoning := "\n".join(filter(None, thoughts)):
        message[REASONING] = reasoning
    if "tool_calls" in message:
        calls = nested(message["tool_calls"])
        message["tool_calls"] = [
            _call(where, c) for c in (calls if type(calls) is list else [calls])
        ]
    return message | {"role": role, "content": "\n".join(texts)}


def read_tools(where: str, cell: Any) -> list[dict[str, Any]]:
    """The tools on offer, each in OpenAI's form."""
    tools = nested(cell)
    tools = [nested(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadInput(f"{where}: the tools are not a list of JSON objects. Mend the record.")
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def _are_blocks(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(b, dict) and "text" in b for b in content)


def _blocks(where: str, content: Any) -> tuple[list[str], list[str]]:
    """The texts and the reasoning in a turn's content."""
    texts, thoughts = [], []
    for block in content if isinstance(content, list) else [content]:
        if not isinstance(block, dict):
            texts.append(as_text(where, "content", block))
        elif block.get("type") in ("thinking", "reasoning"):
            thoughts.append(as_text(where, "content", block.get(block["type"], block.get("text"))))
        elif block.get("text") is not None:
            texts.append(as_text(where, "content", block["text"]))
        else:
            raise BadInput(
                f"{where}: a turn holds {block!r:.60}, which is not text. "
                "Remove that block, or the record."
            )
    return texts, thoughts


def _call(where: str, call: Any) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI's files have them as a string."""
    if isinstance(call, dict):
        given = {key: value for key, value in call.items() if value is not None}
        outer, function = (given, given["function"]) if "function" in given else ({}, given)
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            arguments = nested(function.get("arguments") or function.get("parameters") or {})
            identity = {"id": given["id"]} if "id" in given else {}
            named = {"name": function["name"], "arguments": arguments}
            return {**identity, "type": "function", **outer, "function": named}
    raise BadInput(
        f"{where}: the tool call {call!r:.60} is not JSON with a 'name' and 'arguments'. "
        "Mend the record."
    )

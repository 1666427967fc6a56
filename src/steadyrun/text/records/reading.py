"""The rows of a table as records: OpenAI's messages, ShareGPT, Alpaca, completions and pairs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from steadyrun import readers
from steadyrun.errors import BadInput
from steadyrun.readers import Row, Table, as_text, nested
from steadyrun.readers.dialogue import CHAT_NAMES, is_turn
from steadyrun.readers.tables.table import plain_name
from steadyrun.text.records.messages import REASONING, Message, as_turns, read_message, read_tools
from steadyrun.text.records.record import Chat, Completion, Record, RecordAccount, Turn, shared_text
from steadyrun.text.records.settings import RecordReading
from steadyrun.text.token_file import is_token_file

QUESTIONS = ("prompt", "instruction", "question")
ANSWERS = ("completion", "response", "output", "answer")
INPUTS = ("input", "context")

_NAMES = {
    "chat": CHAT_NAMES,
    "prompt": (*QUESTIONS, "query", "problem", "input"),
    "input": INPUTS,
    "answer": (*ANSWERS, "solution", "target"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": (REASONING, "reasoning", "thinking"),
    "variables": ("chat_template_kwargs",),
    "verdict": ("label", "kto_tag"),
    "id": ("id",),
}
_ONLY_IN_CHATS = ("input", "system", "history", "tools", "reasoning")

_Columns = dict[str, list[str]]  # for each part of a record, the columns that may hold it


class RecordTable:
    """`named` has the columns that flags or their contents gave a part, whatever their names."""

    def __init__(self, table: Table, named: dict[str, str], *, always_chats: bool = False) -> None:
        self.table, self.named, self._always_chats = table, named, always_chats
        self._columns = functools.cache(self._find_columns)

    @classmethod
    def open(cls, path: Path, options: RecordReading, *, answered: bool = True) -> Self | None:
        """None if the file holds text. Without `answered`, a prompt alone is a record."""
        if readers.kind(path) in ("text", "tokens") or is_token_file(path):
            return None
        flags = {"prompt": options.prompt_column, "answer": options.answer_column}
        table = readers.open_table(path, options, [options.text_column, *flags.values()])
        return cls.of(table, options, answered=answered)

    @classmethod
    def of(cls, table: Table, options: RecordReading, *, answered: bool = True) -> Self | None:
        if options.names_columns:
            return cls(table, _named_columns(table, options, answered), always_chats=True)
        if options.text_column is None:
            if (chat := table.find(CHAT_NAMES)) and _holds(table, chat, as_turns):
                return cls(table, {})
            if table.find(["chosen"]) and table.find(["rejected"]):
                return cls(table, {})
            is_usual = table.find(QUESTIONS) and table.find(ANSWERS)
            has_both = table.find(_NAMES["prompt"]) and table.find(_NAMES["answer"])
            if is_usual or (has_both and not table.find(["text"])):
                return cls(table, {})
            if not answered and table.find(_NAMES["prompt"]):
                return cls(table, {})
            chats = [column for column in table.columns if _holds(table, column, _turns)]
            if len(chats) == 1 and not table.find(["text"]):
                return cls(table, {"chat": chats[0]})
            if answered:
                return None
        column = table.text_column(options.text_column)
        if _holds(table, column, _turns):
            return cls(table, {"chat": column})
        return None if answered else cls(table, {"prompt": column})

    def records(self, account: RecordAccount, *, prefers_chats: bool) -> Iterator[Record]:
        """With `prefers_chats`, a `prompt` is a user's turn unless a `completion` follows it."""
        for row in self.table:
            cells = _Cells(row, self._columns(tuple(row.cells)))
            as_chat = self._always_chats or not cells.continues_prompt(prefers_chats)
            yield _record(cells, account, as_chat)
            for column, cell in row.cells.items():
                if column not in cells.used and not _is_blank(cell):
                    account.leave_out(column)

    def _find_columns(self, present: Sequence[str]) -> _Columns:
        free = [column for column in present if column not in self.named.values()]
        columns = {
            part: [c for name in names for c in free if plain_name(c) == plain_name(name)]
            for part, names in _NAMES.items()
        }
        if self.named:  # what the user pointed at is not to be outvoted by a usual name
            columns |= {part: [] for part in ("chat", "prompt", "input")}
        if self.named.keys() & {"chat", "answer"}:
            columns |= {part: [] for part in ("answer", "chosen", "rejected")}
        return columns | {part: [column] for part, column in self.named.items()}


class _Cells:
    """A row's cells by their part in a record. It notes which of them were taken."""

    def __init__(self, row: Row, columns: _Columns) -> None:
        self.row, self.where, self._columns = row, row.where, columns
        self.used: set[str] = set()

    def column(self, part: str) -> str | None:
        columns = (column for column in self._columns[part] if column not in self.used)
        return next((c for c in columns if self.row.cells.get(c) is not None), None)

    def peek(self, part: str) -> Any:
        column = self.column(part)
        cell = None if column is None else self.row.cells[column]
        return None if _is_blank(cell) else cell

    def take(self, part: str) -> Any:
        cell = self.peek(part)
        self.used.add(self.column(part) or "")
        return cell

    def text(self, part: str) -> str:
        return as_text(self.where, self.column(part) or part, self.take(part))

    def continues_prompt(self, prefers_chats: bool) -> bool:
        """It goes by the table's columns, so that a blank cell does not change the layout."""
        names = {part: [*map(plain_name, columns)] for part, columns in self._columns.items()}
        if any(names[part] for part in _ONLY_IN_CHATS) or names["prompt"][:1] != ["prompt"]:
            return False
        return names["answer"][:1] == ["completion"] or not prefers_chats


def _record(cells: _Cells, account: RecordAccount, as_chat: bool) -> Record:
    where, identity = cells.where, cells.peek("id")
    parts = ["chosen", "rejected"] if cells.peek("chosen") or cells.peek("rejected") else ["answer"]
    if (verdict := str(cells.peek("verdict")).strip().lower()) in ("true", "false"):
        cells.take("verdict")
    has_turns = cells.peek("chat") or any(_turns(cells.peek(part)) for part in ("prompt", *parts))
    versions: list[Chat | Completion]
    if len(parts) == 2 and not has_turns and not cells.peek("prompt"):
        versions = [*_parted(*map(cells.text, parts))]
    elif has_turns or as_chat:
        versions = [*_chats(cells, parts, account)]
    else:
        prompt = cells.text("prompt")
        versions = [Completion(prompt, cells.text(part)) for part in parts]
    return Record(where, tuple(versions), identity, is_wanted=verdict != "false")


def _parted(chosen: str, rejected: str) -> list[Completion]:
    """Two whole texts: the words that both begin with are the prompt."""
    prompt = shared_text(chosen, rejected)
    prompt = prompt.rpartition(" ")[0] or prompt
    return [Completion(prompt, text[len(prompt) :]) for text in (chosen, rejected)]


def _chats(cells: _Cells, parts: Sequence[str], account: RecordAccount) -> list[Chat]:
    where = cells.where
    if len(parts) == 1 and cells.peek("chat"):
        prompt, answers = list[Message](), [_messages(cells, "chat")]
        if answers[0][-1]["role"] != "assistant" and cells.peek("answer"):
            prompt, answers = answers[0], [_answer(cells, "answer")]
    else:
        answers = [_answer(cells, part) for part in parts]
        is_whole = all(each and each[0]["role"] in ("system", "user") for each in answers)
        prompt = [] if is_whole else _prompt(cells)
        while len(answers) == 2 and all(answers) and answers[0][0] == answers[1][0]:
            prompt, answers = [*prompt, answers[0][0]], [each[1:] for each in answers]
        if is_whole and cells.peek("prompt") in [prompt, *(m["content"] for m in prompt)]:
            cells.take("prompt")  # it repeats what the answers begin with
    if any(message["role"] == "assistant" for message in prompt):
        account.remark(where, "answers inside the prompt are read, but not trained on.")

    opening = [_turn(where, message, account, trained=True) for message in _history(cells)]
    if len(parts) == 2:
        opening = [replace(turn, trained=False) for turn in opening]
    opening += [_turn(where, message, account, trained=False) for message in prompt]
    has_system = any(m["role"] == "system" for m in [*prompt, *answers[0]][:1])
    if not has_system and cells.peek("system"):
        opening.insert(0, Turn({"role": "system", "content": cells.text("system")}))
    tools = read_tools(where, cells.take("tools")) if cells.peek("tools") else None
    variables = nested(cells.take("variables")) or {}
    if not isinstance(variables, dict):
        raise BadInput(f"{where}: 'chat_template_kwargs' is not a JSON object. Mend the record.")
    endings = ([_turn(where, m, account, trained=True) for m in each] for each in answers)
    return [Chat((*opening, *ending), tools or None, variables) for ending in endings]


def _prompt(cells: _Cells) -> list[Message]:
    if cells.peek("chat"):
        return _messages(cells, "chat")
    if _turns(cells.peek("prompt")):
        return _messages(cells, "prompt")
    asked = "\n\n".join(filter(str.strip, (cells.text("prompt"), cells.text("input"))))
    return [{"role": "user", "content": asked}] if asked else []


def _answer(cells: _Cells, part: str) -> list[Message]:
    if _turns(cells.peek(part)):
        return _messages(cells, part)
    if cells.peek(part) is None:
        return []
    message = {"role": "assistant", "content": cells.text(part)}
    if part == "answer" and (reasoning := cells.text("reasoning")):
        message[REASONING] = reasoning
    return [message]


def _messages(cells: _Cells, part: str) -> list[Message]:
    column, cell = cells.column(part), cells.take(part)
    if (turns := as_turns(cell) or _turns(cell)) is None:
        raise BadInput(
            f"{cells.where}: {column!r} is not a list of turns, each with a role and content. "
            "Mend the record."
        )
    return [read_message(cells.where, turn) for turn in turns]


def _history(cells: _Cells) -> list[Message]:
    """Alpaca's earlier questions and answers."""
    if _turns(cells.peek("history")):
        return _messages(cells, "history")
    pairs = nested(cells.peek("history"))
    if not isinstance(pairs, list) or any(type(p) is not list or len(p) != 2 for p in pairs):
        return []
    cells.take("history")
    return [
        {"role": role, "content": as_text(cells.where, "history", text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turn(where: str, message: Message, account: RecordAccount, *, trained: bool) -> Turn:
    message = dict(message)
    weight = message.pop("weight", 1)
    if message["role"] != "assistant":
        return Turn(message)
    if weight in (0, "0"):
        account.remark(where, "answers with a weight of 0 are read, but not trained on.")
        return Turn(message, weight=False)
    if not trained:
        return Turn(message)
    if weight not in (1, "1"):
        account.remark(where, "weights other than 0 count as 1.")
    if not (message["content"].strip() or message.keys() & {"tool_calls", REASONING}):
        account.remark(where, "empty answers are not trained on.")
        return Turn(message)
    return Turn(message, trained=True)


def _named_columns(table: Table, options: RecordReading, answered: bool) -> dict[str, str]:
    usual = _NAMES["prompt"] + CHAT_NAMES
    named = {"prompt": table.column(options.prompt_column, usual=usual, flag="--prompt-column")}
    is_pairs = table.find(["chosen"]) and table.find(["rejected"])
    if options.answer_column or (answered and not is_pairs):
        usual = _NAMES["answer"]
        named["answer"] = table.column(options.answer_column, usual=usual, flag="--answer-column")
    if named["prompt"] == named.get("answer"):
        raise BadInput(
            f"{table.path}: {named['prompt']!r} cannot be both the prompt and the answer. "
            "Give --prompt-column and --answer-column two columns."
        )
    return named


def _turns(cell: Any) -> list[dict[str, Any]] | None:
    """A cell's turns, or its one turn. An answer that merely is JSON has none."""
    cell = nested(cell)
    turns = [cell] if isinstance(cell, dict) else as_turns(cell)
    return turns if turns and any(map(is_turn, turns)) else None


def _holds(table: Table, column: str, read: Callable[[Any], object]) -> bool:
    return any(read(row.cells.get(column)) for row in table.sample)


def _is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or cell in ("", [], {})

"""How a model's chats are laid out as text, and where in that text its answers are.

Nothing here knows a particular template. What one can render, and how it ends a turn, is found
by rendering small chats with a mark in them.
"""

import contextlib
import datetime
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from steadyrun.base import decoding
from steadyrun.base.files import expanded
from steadyrun.errors import BadInput
from steadyrun.text.records import template as templates
from steadyrun.text.records.messages import REASONING, Message
from steadyrun.text.records.record import Chat, RecordAccount, Turn, shared_text
from steadyrun.text.records.template import Refused, Template
from steadyrun.text.tokenizer import Tokenizer

THOUGHT, THOUGHT_END = "<think>", "</think>"

_MARK = "\ue000mark\ue001"
_ASK: Message = {"role": "user", "content": "Question"}
_REPLY: Message = {"role": "assistant", "content": "Answer"}
_KNOWN_KEYS = {"role", "content", "tool_calls", REASONING}
_ANCHOR = 8  # characters by which a place in one rendering is found in another
_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Passage:
    """Text that the model reads as one sequence, and the ranges of it that are trained on."""

    text: str
    answers: list[tuple[int, int]]


class ChatLayout:
    def __init__(self, source: str, name: str, tokenizer: Tokenizer, date: str | None) -> None:
        self.tokenizer, self.date = tokenizer, date or datetime.date.today().isoformat()
        self.end_of_text = "" if tokenizer.end_id is None else tokenizer.decode([tokenizer.end_id])
        end = {"eos_token": self.end_of_text} if self.end_of_text else {}
        self.template = Template(source, name, {**end, **tokenizer.named_tokens}, self.date)
        self.is_plain = templates.is_plain(source)

    @classmethod
    def choose(cls, wanted: str, tokenizer: Tokenizer, date: str | None = None) -> Self:
        """The layout that `--chat-template` names."""
        own = templates.own_source(tokenizer.files()) if wanted == "auto" else None
        if own is not None:
            return cls(own, f"The model's {templates.FILE}", tokenizer, date)
        if wanted in ("auto", "plain"):
            source = templates.plain_source(tokenizer.decode(tokenizer.start_ids))
            return cls(source, "plain", tokenizer, date)
        try:
            source = "".join(decoding.read_text(expanded(wanted)))
        except BadInput as error:
            raise BadInput(
                f"{decoding.cause(error)}. "
                "Give --chat-template auto, plain, or a file with a Jinja template."
            ) from None
        return cls(source, wanted, tokenizer, date)

    @property
    def reasons(self) -> bool:
        """Whether answers may begin with reasoning."""
        return THOUGHT_END in self.template.source or self._shows_reasoning

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        ending = self.tokenizer.added.get(self._closing[0])
        return self.tokenizer.stop_ids | ({ending} if ending is not None else set())

    def files(self) -> dict[str, bytes]:
        """The tokenizer's files, with which other programs use this layout and stop in time."""
        files = templates.with_source(self.tokenizer.files(), self.template.source)
        config = json.loads(files.get(_GENERATION_CONFIG, b"{}"))
        listed = config.get("eos_token_id")
        if self.stop_ids - {*(listed if isinstance(listed, list) else [listed])}:
            config.pop("_from_model_config", None)  # else transformers may take config.json's
            config["eos_token_id"] = sorted(self.stop_ids)
            files[_GENERATION_CONFIG] = json.dumps(config, indent=2).encode()
        return files

    def prompt(self, where: str, chat: Chat, account: RecordAccount) -> str:
        """What the model reads before it answers `chat`."""
        chat = self._fitted(where, chat, account)
        with self._explaining(where):
            return self._render(chat, len(chat.turns), asking=True)

    def passages(self, where: str, chat: Chat, account: RecordAccount) -> list[Passage]:
        """Each answer, after just the text that the model would see when it gives that answer.

        A chat is one passage, unless the template rewrites earlier turns as the chat goes on.
        """
        chat, passages = self._fitted(where, chat, account), list[Passage]()
        with self._explaining(where):
            for index in (index for index, turn in enumerate(chat.turns) if turn.trained):
                prompt, answer = self._exchange(chat, index)
                content = chat.turns[index].message["content"].rpartition(THOUGHT_END)[2]
                if content.strip() not in answer:
                    account.remark(where, "the template changes or leaves out an answer's text.")
                spans = [(len(prompt), len(prompt + answer))]
                if passages and prompt.startswith(passages[-1].text):
                    spans = passages.pop().answers + spans
                passages.append(Passage(prompt + answer, spans))
            if passages:
                with contextlib.suppress(Refused):
                    whole = self._render(chat, len(chat.turns), asking=False)
                    if whole.startswith(passages[-1].text):
                        passages[-1] = replace(passages[-1], text=whole)
        return passages

    def question_in(self, prompt: str) -> str:
        """The user's last turn in a rendered prompt; all of the prompt if it cannot be told."""
        marked = _ASK | {"content": _MARK}
        before, _, after = self._probe(_ASK, _REPLY, marked, asking=True).partition(_MARK)
        lead = before.rpartition(_REPLY["content"])[2].rpartition(self._closing[0] or _MARK)[2]
        if not (lead.strip() and after and prompt.endswith(after)):
            return prompt
        return prompt.removesuffix(after).rpartition(lead.lstrip())[2]

    def _exchange(self, chat: Chat, index: int) -> tuple[str, str]:
        """The prompt for the turn at `index`, and that turn up to its end token."""
        prompt = self._render(chat, index, asking=True)
        whole = self._render(chat, index + 1, asking=False)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = whole[self._answer_start(chat, index, prompt, whole) :]
            if prompt.rstrip().endswith(THOUGHT) and THOUGHT_END not in answer:
                answer = f"{_reasoning(chat.turns[index].message)}\n{THOUGHT_END}\n\n{answer}"
        ending, trailer, is_written = self._closing
        if not is_written:
            return prompt, answer + ending
        # A call of a tool may have another end token than an answer has.
        return prompt, answer.removesuffix(trailer) if answer.endswith(trailer) else answer.rstrip()

    def _answer_start(self, chat: Chat, index: int, prompt: str, whole: str) -> int:
        """For a template that writes a prompt otherwise once the answer is there."""
        marked = replace(chat, turns=(*chat.turns[:index], Turn(_REPLY | {"content": _MARK})))
        head = self._render(marked, index + 1, asking=False).partition(_MARK)[0]
        shared = shared_text(prompt, whole)
        asked = chat.turns[index - 1].message["content"].strip()[-_ANCHOR:] if index else ""
        if prompt.rfind(asked) + len(asked) > len(shared):  # the difference lies in earlier turns
            after = prompt[prompt.rfind(asked) :]
            start = max(head.rfind(asked), 0)
            shared = whole[:start] + shared_text(after, whole[start:])
        return len(re.sub(r"<[^<>]*\Z", "", shared_text(shared, head)))

    @cached_property
    def _closing(self) -> tuple[str, str, bool]:
        """The token that ends an answer, what follows it, and whether the template writes it."""
        marked = _REPLY | {"content": _MARK}
        try:
            text = self.template.render([_ASK, marked], asking=False)
            if _MARK not in text:
                raise Refused("it leaves the answer out")
        except Refused as refusal:
            raise BadInput(
                f"{self.template.name} cannot render a question and its answer: {refusal}. "
                "Mend it, or give --chat-template another file, or plain."
            ) from None
        last = text.rpartition(_MARK)[2]
        inner = self._probe(_ASK, marked, _ASK).partition(_MARK)[2]
        # Some templates end a whole chat with one more token, which no inner turn has.
        for tail in (shared_text(last, inner), last):
            tokens = sorted((tail.find(t), -len(t), t) for t in self._specials if t in tail)
            stops = [each for each in tokens if self._specials[each[2]] in self.tokenizer.stop_ids]
            for place, _, token in stops or tokens:
                return token, last[place + len(token) :], True
        # Others leave it to the next turn's first token.
        stops_next = (t for t, id in self._specials.items() if id in self.tokenizer.stop_ids)
        following = (t for t in stops_next if inner.removeprefix(last).startswith(t))
        return next(following, self.end_of_text), "", False

    @cached_property
    def _specials(self) -> dict[str, int]:
        return {text: token for text, token in self.tokenizer.added.items() if text.strip()}

    def _fitted(self, where: str, chat: Chat, account: RecordAccount) -> Chat:
        """`chat`, with what the template cannot render moved to where it can, or named."""
        if chat.tools and not self._shows_tools:
            account.leave_out("tools")
            chat = replace(chat, tools=None)
        turns = [replace(t, message=self._message(where, t.message, account)) for t in chat.turns]
        if [turn.role for turn in turns[:2]] == ["system", "user"] and not self._shows_system:
            account.remark(where, "the template has no system turn, so it opens the user's turn.")
            joined = "\n\n".join(turn.message["content"] for turn in turns[:2])
            turns[:2] = [Turn(turns[1].message | {"content": joined})]
        return replace(chat, turns=tuple(turns))

    def _message(self, where: str, message: Message, account: RecordAccount) -> Message:
        for key in message:
            if key not in _KNOWN_KEYS and key not in self._fields:
                account.leave_out(key)
        if REASONING in message and not self._shows_reasoning:
            account.leave_out(REASONING)
        if "tool_calls" in message and not self._shows_calls:
            account.remark(where, "the template cannot render tool calls, so they are JSON text.")
            calls = [json.dumps(c["function"], ensure_ascii=False) for c in message["tool_calls"]]
            content = "\n".join(filter(None, [message["content"], *calls]))
            return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}
        if message["role"] == "tool" and not self._shows_results:
            account.remark(where, "the template has no tool turn, so results are the user's turns.")
            return message | {"role": "user"}
        return message

    @cached_property
    def _fields(self) -> set[str]:
        """The fields of a turn that the template mentions."""
        pattern = r"""\b(?:\w*message\w*|msg|m|turn|follow)(?:\.get\(['"]|\.|\[['"])(\w+)"""
        return set(re.findall(pattern, self.template.source))

    @cached_property
    def _shows_system(self) -> bool:
        return _MARK in self._probe({"role": "system", "content": _MARK}, _ASK, asking=True)

    @cached_property
    def _shows_tools(self) -> bool:
        schema = {"type": "object", "properties": {}, "required": []}
        function = {"name": _MARK, "description": "A tool.", "parameters": schema}
        return _MARK in self._probe(_ASK, tools=[{"type": "function", "function": function}])

    @cached_property
    def _shows_calls(self) -> bool:
        return _MARK in self._probe(_ASK, _calling(_MARK))

    @cached_property
    def _shows_results(self) -> bool:
        result = {"role": "tool", "content": _MARK, "name": "tool", "tool_call_id": "call00001"}
        return _MARK in self._probe(_ASK, _calling("tool") if self._shows_calls else _REPLY, result)

    @cached_property
    def _shows_reasoning(self) -> bool:
        opens_thought = self._probe(_ASK, asking=True).rstrip().endswith(THOUGHT)
        return opens_thought or _MARK in self._probe(_ASK, _REPLY | {REASONING: _MARK})

    def _probe(self, *messages: Message, asking: bool = False, **variables: Any) -> str:
        try:
            return self.template.render(messages, asking=asking, **variables)
        except Refused:
            return ""

    def _render(self, chat: Chat, count: int, *, asking: bool) -> str:
        messages = [turn.message for turn in chat.turns[:count]]
        variables = {k: v for k, v in chat.variables.items() if k not in ("asking", "messages")}
        return self.template.render(messages, asking=asking, **variables | {"tools": chat.tools})

    @contextlib.contextmanager
    def _explaining(self, where: str) -> Iterator[None]:
        _ = self._closing  # a template that fails on any chat is to blame, and not the record
        try:
            yield
        except Refused as refusal:
            raise BadInput(
                f"{where}: the chat template refuses this chat: {refusal}. "
                "Mend the record, or give --chat-template another file, or plain."
            ) from None


def without_reasoning(answer: str) -> str:
    return answer.rpartition(THOUGHT_END)[2].strip()


def reasoning_in(answer: str) -> str:
    return answer.rpartition(THOUGHT_END)[0].rpartition(THOUGHT)[2].strip()


def _reasoning(message: Message) -> str:
    return str(message.get(REASONING) or reasoning_in(message["content"])).strip("\n")


def _calling(name: str) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    return _REPLY | {"content": "", "tool_calls": [call]}

"""Answers to chats, in the layout in which the model was trained."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models.generation.sampling import Sampling
from steadyrun.models.generation.stream import Stream
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.chat.data import target_layout
from steadyrun.recipes.lm.loading import Loaded
from steadyrun.text.records.messages import read_message, read_tools
from steadyrun.text.records.record import Chat, RecordAccount, Turn


class Assistant:
    def __init__(self, target: Target, loaded: Loaded) -> None:
        self._model, self._layout = loaded.model, target_layout(target, loaded.tokenizer)
        self._warn_once = functools.cache(console.warn)

    def answer(
        self, messages: Sequence[Mapping[str, Any]], sampling: Sampling, tools: Any = None
    ) -> Stream:
        """A chat that outgrows the model's window loses its oldest exchanges."""
        if sampling.endless or sampling.reset_on or sampling.reset_after:
            raise BadInput("An answer has an end. Leave out --endless and the --reset flags.")
        turns = tuple(Turn(read_message("The chat", message)) for message in messages)
        chat = Chat(turns, read_tools("The chat", tools) if tools else None)
        account = RecordAccount()
        size = sampling.window or self._model.positions
        room = size - min(sampling.limit or 0, size // 4)
        prompt = self._layout.prompt("The chat", chat, account)
        while len(self._layout.tokenizer.encode(prompt)) > room and (shorter := _shortened(chat)):
            self._warn_once("The chat has outgrown the window, so its oldest turns are left out.")
            chat, prompt = shorter, self._layout.prompt("The chat", shorter, account)
        for line in account.lines("The chat"):
            self._warn_once(line)
        tokenizer, stop_ids = self._layout.tokenizer, self._layout.stop_ids
        return Stream(self._model, tokenizer, prompt, sampling, answer_ends=stop_ids)


def _shortened(chat: Chat) -> Chat | None:
    users = [index for index, turn in enumerate(chat.turns) if turn.role == "user"]
    if len(users) < 2:
        return None
    return replace(chat, turns=chat.turns[: users[0]] + chat.turns[users[1] :])

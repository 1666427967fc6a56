"""A language model that is loaded once, and asked many times."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from steadyrun.base.settings import declarations, parse, pick
from steadyrun.errors import BadInput
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import Stream, stream
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import engine
from steadyrun.recipes.lm.chat.conversation import Assistant


class Model:
    """What `steadyrun.load` returns. Settings are the sampling flags of `steadyrun generate`."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        values = parse(declarations(Engine) | declarations(Sampling), settings)
        self._usual = {key: values[key] for key in values.keys() & declarations(Sampling).keys()}
        self._name, self._loaded = name, engine.load(name, pick(Engine, values))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, tools: Any = None, **settings: Any
    ) -> str:
        """The assistant's answer to `messages`, each a dict with "role" and "content"."""
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not (is_list and all(isinstance(message, Mapping) for message in messages)):
            raise BadInput('Expected messages such as [{"role": "user", "content": "Hello"}].')
        if (sampling := self._sampling(settings)).samples > 1:
            raise BadInput("A chat has one answer. Leave out samples, and ask again for another.")
        return _texts(self._assistant.answer(messages, sampling, tools), 1)[0]

    def generate(self, prompts: str | Sequence[str], **settings: Any) -> list[str]:
        """A continuation of each prompt; with `samples=N`, N in a row for each."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not isinstance(prompts, list | tuple) or not all(isinstance(p, str) for p in prompts):
            raise BadInput("Expected a list of prompts, each a string.")
        if (sampling := self._sampling(settings)).limit is None:
            raise BadInput("Endless text never returns. Give tokens, or use steadyrun.generate.")
        model, tokenizer = self._loaded.model, self._loaded.tokenizer
        streams = (stream(model, tokenizer, prompt, sampling) for prompt in prompts)
        return [text for each in streams for text in _texts(each, sampling.samples)]

    @functools.cached_property
    def _assistant(self) -> Assistant:
        return Assistant(Target(self._name), self._loaded)

    def _sampling(self, settings: Mapping[str, Any]) -> Sampling:
        return pick(Sampling, self._usual | parse(declarations(Sampling), settings))


def _texts(pieces: Stream, samples: int) -> list[str]:
    texts = [""] * samples
    for piece in pieces:
        texts[piece.sample] += piece.text
    return texts

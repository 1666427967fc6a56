"""A stream of generated text, from any language model."""

import itertools
import secrets
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from steadyrun.base import seeds
from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.choice import choose
from steadyrun.models.generation.context import Context
from steadyrun.models.generation.prompt import Prompt
from steadyrun.models.generation.sampling import Sampling
from steadyrun.text.tokenizer import Tokenizer, last_tokens, opening_length, with_start

_BETWEEN_TEXTS = "\n\n"  # how an endless stream shows the end-of-text token


@dataclass(frozen=True)
class Piece:
    """What one token adds to a sample. `text` is empty while it is held back.

    Held text that comes out at the end has a piece of its own, with no token.
    """

    sample: int
    text: str
    token: int | None


def stream(model: LanguageModel, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> "Stream":
    """Continue `prompt`. The model, its mode and the global generators are left as they were."""
    return Stream(model, tokenizer, prompt, sampling)


class Stream(Iterator[Piece]):
    """Each token is made when it is asked for. The samples of a batch take turns.

    With `answer_ends`, the prompt is a whole chat. The answer ends at any of those tokens, and
    has no space around it.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        prompt: str,
        sampling: Sampling,
        *,
        answer_ends: Collection[int] | None = None,
    ) -> None:
        if (sampling.window or 0) > model.positions:
            raise BadInput(
                f"A --window of {sampling.window:,} is more than the model's "
                f"{model.positions:,} positions. Choose a smaller one."
            )
        self._model, self._tokenizer, self._sampling = model, tokenizer, sampling
        self._answer_ends = answer_ends
        self._size = sampling.window or model.positions
        self._prompt = Prompt(tokenizer, prompt, sampling.prompt_file, self._size)
        self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._is_stopping = self._is_clearing = False
        self._pieces = self._generate()

    @property
    def prompt(self) -> str:
        """The text that is continued. That of a file may change at a reset."""
        return self._prompt.text

    def __next__(self) -> Piece:
        return next(self._pieces)

    def stop(self) -> None:
        """End after the current token. Any thread or signal handler may call this."""
        self._is_stopping = True

    def clear(self) -> None:
        """Return to the prompt after the current token. It is as safe to call as `stop`."""
        self._is_clearing = True

    def close(self) -> None:
        """End at once and free the cache."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self) -> Generator[Piece, None, None]:
        sampling = self._sampling
        is_answer = self._answer_ends is not None
        ends = () if sampling.ignore_end else self._answer_ends or self._tokenizer.stop_ids
        running = {
            sample: _Transcript(self._tokenizer, self._prompt.ids, sampling, trims=is_answer)
            for sample in range(sampling.samples)
        }
        window, age = self._new_window(), 0
        for index in itertools.islice(itertools.count(), sampling.limit):
            if self._is_stopping or not running:
                break
            if self._is_clearing or age == sampling.reset_after:
                self._is_clearing = False
                self._prompt.read_again()
                window, age = self._new_window(), 0
                for transcript in running.values():
                    transcript.restart()
            drawn, age = self._draw(window, index), age + 1
            for sample, transcript in list(running.items()):
                token = drawn[sample]
                if token not in ends:
                    yield Piece(sample, transcript.add(token), token)
                elif sampling.endless:
                    yield Piece(sample, transcript.add_break(), token)
                else:
                    yield from transcript.finish(sample)
                if transcript.wants_reset:
                    self.clear()
                if transcript.is_over:
                    del running[sample]
        for sample, transcript in running.items():
            yield from transcript.finish(sample)

    def _new_window(self) -> Context:
        tokenizer, prompt, limit = self._tokenizer, self._prompt.ids, self._sampling.limit
        start = list(tokenizer.start_ids)
        # A chat's template decides whether it has a first token. If so, a cut must not take it.
        if start and (self._answer_ends is None or self.prompt.startswith(tokenizer.decode(start))):
            prompt = with_start(tokenizer, prompt if self.prompt else [])
            prompt = last_tokens(tokenizer, prompt, self._size)
        size = self._size if limit is None else min(self._size, len(prompt) + limit)
        return Context(
            self._model, prompt, self._sampling.samples, size, opening_length(tokenizer, prompt)
        )

    def _draw(self, window: Context, index: int) -> list[int]:
        # A padded vocabulary has ids that stand for no text.
        logits = window.logits()[:, : self._tokenizer.vocab_size]
        draws = [seeds.uniform(self._seed, sample, index) for sample in range(len(logits))]
        tokens = choose(
            logits, window.tokens, torch.tensor(draws, dtype=torch.float64), self._sampling
        )
        window.append(tokens)
        return tokens.tolist()


class _Transcript:
    """The text of one sample. Whatever may yet become a stop string is held back."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], sampling: Sampling, *, trims: bool
    ) -> None:
        self._trims, self._is_blank = trims, True
        self._stops, self._resets = sampling.stop, sampling.reset_on
        self._reach = max(map(len, self._resets), default=0)
        self._decoder = tokenizer.stream()
        for token in prompt[-8:]:  # whether a token starts with a space may depend on those before
            self._decoder(token)
        self._decoder.flush()
        self._held = ""
        self.is_over = False
        self.restart()

    def restart(self) -> None:
        self._recent, self.wants_reset = "", False

    def add(self, token: int) -> str:
        text = self._decoder(token)
        recent = self._recent + text
        if ends := [recent.index(mark) + len(mark) for mark in self._resets if mark in recent]:
            text, self.wants_reset = recent[len(self._recent) : min(ends)], True
        self._recent = recent[len(recent) - min(self._reach, len(recent)) :]
        return self._release(text)

    def add_break(self) -> str:
        self.wants_reset = True
        return self._release(self._decoder.flush() + _BETWEEN_TEXTS)

    def finish(self, sample: int) -> Iterator[Piece]:
        text = self._release(self._decoder.flush()) + self._held
        text, self.is_over = text.rstrip() if self._trims else text, True
        if text:
            yield Piece(sample, text, None)

    def _release(self, text: str) -> str:
        text = self._held + text
        if self._trims and self._is_blank:
            text = text.lstrip()
            self._is_blank = not text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.is_over = "", True
            return text[: min(starts)]
        doubtful = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        safe = next(doubtful, len(text))
        if self._trims:
            safe = len(text[:safe].rstrip())
        self._held = text[safe:]
        return text[:safe]

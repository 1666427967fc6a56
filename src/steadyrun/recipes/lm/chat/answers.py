"""Generated answers to records, and whether they are the wanted ones."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import steadyrun as sr
from steadyrun.base import console
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.batch import Asked, Greedy
from steadyrun.models.generation.sampling import Sampling
from steadyrun.recipes.lm.chat.batches import Batch, Collate, answer_loss, count_trained
from steadyrun.text.records.layout import THOUGHT_END, ChatLayout, without_reasoning
from steadyrun.text.records.record import Chat, RecordAccount, Turn
from steadyrun.text.records.sets import Records
from steadyrun.text.tokenizer import last_tokens
from steadyrun.text.vocabulary import UNKNOWN

EXACT_MATCH = "exact_match"

_SLACK = 16  # tokens, for the space around an answer and its end
_THINKING = 256  # tokens beyond the wanted answer's, for a model that reasons first
_TOKENS_AT_ONCE = 4096  # of records whose answers are generated together


@dataclass(frozen=True)
class Answerer:
    layout: ChatLayout
    is_chat: bool

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.layout.stop_ids if self.is_chat else self.layout.tokenizer.stop_ids

    def text(self, ids: Sequence[int]) -> str:
        """An answer without its end token."""
        ids = ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids
        return self.layout.tokenizer.decode(ids).strip()

    def greedy(self, model: LanguageModel, give_up: Callable[[], bool] = lambda: False) -> Greedy:
        return Greedy(model, self.stop_ids, self.layout.tokenizer.vocab_size, give_up)

    def asked(self, model: LanguageModel, prompt: list[int], limit: int) -> Asked:
        """A prompt that is too long keeps its end, and leaves room for an answer."""
        if len(prompt) > model.positions:
            room = model.positions - min(limit, model.positions // 2) + 1
            prompt = last_tokens(self.layout.tokenizer, prompt, room)
        return Asked(prompt, limit)

    def compared(
        self, model: LanguageModel, prompt: list[int], wanted: list[int], tokens: int | None
    ) -> Asked:
        """An answer is given up as soon as it cannot become the wanted one."""
        text = self.text(wanted)
        if THOUGHT_END in text or (self.is_chat and self.layout.reasons):
            return self.asked(model, prompt, tokens or len(wanted) + _THINKING)

        def is_wrong(answer: list[int]) -> bool:
            return not text.startswith(self.text(answer).rstrip(UNKNOWN))  # half a character

        # Spelled byte by byte, the wanted answer still fits.
        limit = tokens or len(text.encode(errors="replace")) + _SLACK
        return replace(self.asked(model, prompt, limit), is_settled=is_wrong)

    def was_cut(self, asked: Asked, answer: list[int]) -> bool:
        """Whether it ran out of tokens while it could still have become the wanted one."""
        return answer[-1] not in self.stop_ids and not asked.is_settled(answer)


@dataclass(frozen=True)
class Questions:
    """The samples of a run on records: greedy answers to the first of a set, or to a prompt."""

    answerer: Answerer
    records: Records

    def answer(
        self, model: LanguageModel, prompt: str, sampling: Sampling, give_up: Callable[[], bool]
    ) -> list[dict[str, Any]]:
        answerer, layout = self.answerer, self.answerer.layout
        if prompt:
            chat = Chat((Turn({"role": "user", "content": prompt}),))
            prompts = [layout.tokenizer.encode(layout.prompt("The prompt", chat, RecordAccount()))]
            questions, wanted = [prompt], [""]
        else:
            count = min(sampling.samples, len(self.records))
            exchanges = [last_exchange(self.records, index) for index in range(count)]
            prompts, wanted = [p for p, _ in exchanges], [answerer.text(a) for _, a in exchanges]
            questions = [layout.question_in(layout.tokenizer.decode(ids)) for ids in prompts]
        asked = [answerer.asked(model, ids, sampling.limit or 1) for ids in prompts]
        answers = map(answerer.text, answerer.greedy(model, give_up).answers(asked))
        return [
            {"prompt": "", "question": question, "text": text, "wanted": right}
            for question, text, right in zip(questions, answers, wanted, strict=True)
        ]


def last_exchange(records: Records, index: int) -> tuple[list[int], list[int]]:
    """The prompt of a record's last answer, and that answer. Of a pair, the chosen one."""
    sequence = records.whole(index)[0 if records.is_pairs else -1]
    answer = sequence.last_answer
    return sequence.ids[: answer.start].tolist(), sequence.ids[answer].tolist()


def evaluation(
    records: Records,
    collate: Collate,
    *,
    loss: Callable[[LanguageModel, Batch], Any] = answer_loss,
    count: Callable[[Batch], int] = count_trained,
    answerer: Answerer | None = None,
    tokens: int | None = None,
    batch_size: int | None = None,
) -> sr.Eval:
    """With an `answerer`, the last answer of each record is also generated, and compared."""
    if answerer is None:
        return sr.Eval(records, loss, count=count, collate=collate, batch_size=batch_size)

    warn_once = functools.cache(console.warn)

    def score(model: LanguageModel, batch: Batch) -> dict[str, Any]:
        exchanges = [last_exchange(records, number) for number in batch.numbers.tolist()]
        asked = [answerer.compared(model, *exchange, tokens) for exchange in exchanges]
        answers = list(answerer.greedy(model).answers(asked))
        if any(map(answerer.was_cut, asked, answers)):
            warn_once("Some answers had not ended. `eval --tokens` sets the limit.")
        means = loss(model, batch)
        return (means if isinstance(means, dict) else {"loss": means}) | {
            "prediction": [without_reasoning(answerer.text(answer)) for answer in answers],
            "target": [without_reasoning(answerer.text(wanted)) for _, wanted in exchanges],
        }

    batch_size = records.fitting(_TOKENS_AT_ONCE)
    metrics = {EXACT_MATCH: _exact_match}
    return sr.Eval(
        records, score, count=count, collate=collate, metrics=metrics, batch_size=batch_size
    )


def _exact_match(answers: Sequence[str], wanted: Sequence[str]) -> float:
    return 100 * sum(a == b for a, b in zip(answers, wanted, strict=True)) / len(wanted)

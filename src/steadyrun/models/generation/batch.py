"""Greedy answers to many prompts at once. What the prompts share is read once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from steadyrun.base import heartbeat
from steadyrun.models.causal import LanguageModel
from steadyrun.models.generation.choice import choose
from steadyrun.models.generation.context import Context
from steadyrun.models.generation.sampling import Sampling
from steadyrun.models.packing import Growing, Tree
from steadyrun.text.tokenizer import shared_length

_GREEDY = Sampling(temperature=0)
_MOST_PROMPTS = 64
_MOST_TOKENS = 4096  # of prompts in a batch


@dataclass(frozen=True)
class Asked:
    ids: list[int]
    limit: int  # the most tokens in the answer
    is_settled: Callable[[list[int]], bool] = lambda _: False  # then the rest is of no interest


@dataclass(frozen=True)
class Greedy:
    """The model must be in eval mode. An answer that reaches its limit has no stop token."""

    model: LanguageModel
    stop_ids: Collection[int]
    vocab_size: int  # of the tokenizer: a padded vocabulary has ids that stand for no text
    give_up: Callable[[], bool] = lambda: False

    def answers(self, questions: Sequence[Asked]) -> Iterator[list[int]]:
        """In order. Each prompt must fit in the model's positions."""
        for some in _batches(questions):
            room = self.model.positions + 1
            batch = [replace(q, limit=min(q.limit, room - len(q.ids))) for q in some]
            with torch.no_grad():
                if max(len(q.ids) + q.limit - 1 for q in batch) <= self.model.packing_limit:
                    answers = self._together(batch)
                else:
                    answers = list(map(self._alone, batch))
            yield from answers

    def _together(self, batch: list[Asked]) -> list[list[int]]:
        device = self.model.head.device
        tree, paths = Tree.of([np.array(question.ids) for question in batch])
        tree = tree.to(device)
        growing = Growing(tree, paths)
        tokens, wanted = tree.tokens, torch.tensor([path[-1] for path in paths], device=device)
        answers, running = [list[int]() for _ in batch], list(range(len(batch)))
        while running and not self.give_up():
            drawn = self._draw(self.model.logits(self.model.packed(tokens, growing, wanted)))
            for index, token in zip(running, drawn.tolist(), strict=True):
                answers[index].append(token)
            if running := [i for i in running if not self._is_over(answers[i], batch[i])]:
                growing.grow(tokens.new_tensor(running))
                tokens = tokens.new_tensor([answers[index][-1] for index in running])
                wanted = torch.arange(len(running), device=device)
        return answers

    def _alone(self, question: Asked) -> list[int]:
        window = Context(self.model, question.ids, 1, len(question.ids) + question.limit)
        answer = list[int]()
        while not (answer and self._is_over(answer, question)) and not self.give_up():
            window.append(token := self._draw(window.logits()))
            answer.append(int(token))
        return answer

    def _draw(self, logits: Tensor) -> Tensor:
        heartbeat.pulse()
        return choose(logits[:, : self.vocab_size], logits[:, :0], logits[:, 0], _GREEDY)

    def _is_over(self, answer: list[int], question: Asked) -> bool:
        has_ended = len(answer) >= question.limit or answer[-1] in self.stop_ids
        return has_ended or question.is_settled(answer)


def _batches(questions: Sequence[Asked]) -> Iterator[list[Asked]]:
    batch, size = list[Asked](), 0
    for question in questions:
        shared = shared_length(np.array(batch[-1].ids), np.array(question.ids)) if batch else 0
        size += len(question.ids) - shared
        if batch and (size > _MOST_TOKENS or len(batch) == _MOST_PROMPTS):
            yield batch
            batch, size = [], len(question.ids)
        batch.append(question)
    if batch:
        yield batch

"""The LSTM as a language model: its data, its loss and its scores."""

import sys
from collections.abc import Sequence

from torch import Tensor, nn

import steadyrun as sr
from steadyrun.errors import BadInput
from steadyrun.recipes.classify.batches import NO_LABEL, Batch, Texts, collate
from steadyrun.recipes.classify.classifier import Classifier
from steadyrun.recipes.classify.example import Example


def pieces(classifier: Classifier, examples: Sequence[Example]) -> Texts:
    """The whole of each text, in pieces that overlap by a word so that none goes unpredicted."""
    size = classifier.max_tokens
    texts = (classifier.tokenize(example.whole, None, sys.maxsize) for example in examples)
    found = Texts(
        (tokens[start : start + size], NO_LABEL)
        for tokens in texts
        for start in range(0, len(tokens) - 1, size - 1)
    )
    if not found:
        raise BadInput(f"{examples[0].where}: no text has two words, so none can be predicted.")
    return found


def task(data: Texts) -> sr.Task:
    return sr.Task(data, _loss, count=_count, collate=collate, unit="tokens")


def evaluation(data: Texts, most: int | None = None) -> sr.Eval:
    return sr.Eval(data, _loss, count=_count, collate=collate, examples=most)


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = model(batch.tokens, batch.mask)
    return loss


def _count(batch: Batch) -> int:
    return int(batch.mask[:, 1:].sum())

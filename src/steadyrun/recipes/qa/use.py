"""`eval`, `predict` and `export` for question answering."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models.encoders import Encoder, load_encoder, rebuild_encoder
from steadyrun.recipes.bundle import is_bundle, open_bundle, read_manifest, refuse_choice_of_weights
from steadyrun.recipes.job import Scoring, Target
from steadyrun.recipes.qa.answering import HEAD, Answerer, Search
from steadyrun.recipes.qa.questions import read_questions
from steadyrun.recipes.qa.settings import Predict, Score

_QUESTIONS_AT_ONCE = 64


def scoring(target: Target, data: tuple[str, ...], settings: Score) -> Scoring:
    questions = read_questions(data, settings)
    encoder, search = _load(target, settings)
    if not search.abstain and (count := sum(not question.answers for question in questions)):
        console.warn(
            f"{count:,} of the questions have no answer, and count as wrong because the model "
            "always gives one. If it was trained on such questions, give --abstain."
        )
    return Scoring(encoder.model, Answerer(encoder, search).eval(questions))


def predict(
    target: Target, data: tuple[str, ...], settings: Predict, device: torch.device
) -> Iterator[dict[str, Any]]:
    questions = read_questions(data, settings, answered=False)
    encoder, search = _load(target, settings)
    model, answerer = encoder.model.to(device), Answerer(encoder, search)
    for start in range(0, len(questions), _QUESTIONS_AT_ONCE):
        some = questions[start : start + _QUESTIONS_AT_ONCE]
        for question, answer in zip(some, answerer.answer(model, some, device), strict=True):
            yield {
                "id": question.id,
                "question": question.text,
                "answer": answer.text,
                "start": answer.start,
                "probability": round(answer.probability, 6),
            }


def export(target: Target, out: Path) -> None:
    bundle = open_bundle(target, "qa")
    bundle.export(rebuild_encoder(bundle.assets, HEAD).model, out)


def _load(target: Target, settings: Score) -> tuple[Encoder, Search]:
    known = {}
    if is_bundle(target):
        bundle = open_bundle(target, "qa")
        encoder, known = rebuild_encoder(bundle.assets, HEAD), read_manifest(bundle.assets)
        bundle.load(encoder.model)
    else:
        refuse_choice_of_weights(target)
        encoder = load_encoder(target.name, HEAD)
        if encoder.untrained:
            raise BadInput(
                f"{target.name} was not trained to answer questions: it lacks "
                f"{encoder.untrained[0]}. Train it with `steadyrun train qa --model`."
            )
        encoder.model.eval()
    return encoder, Search.settle(settings, known, encoder.positions)

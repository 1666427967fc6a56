"""`eval`, `predict` and `export` for text classification."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models.encoders import load_encoder
from steadyrun.recipes.bundle import is_bundle, open_bundle, refuse_choice_of_weights
from steadyrun.recipes.classify import pretraining
from steadyrun.recipes.classify.classifier import HEAD, Classifier, from_assets, from_encoder
from steadyrun.recipes.classify.example import Example, label_key
from steadyrun.recipes.classify.examples import read_labelled, read_texts
from steadyrun.recipes.classify.labels import targets
from steadyrun.recipes.classify.recall import Recall, warn_of_unpredicted
from steadyrun.recipes.classify.settings import Predict, Score
from steadyrun.recipes.job import Scoring, Target

_HUB_TOKENS = 512
_TEXTS_AT_ONCE = 1024


def scoring(target: Target, data: tuple[str, ...], settings: Score) -> Scoring:
    classifier = _load(target, settings)
    if not classifier.classes:
        texts = pretraining.pieces(classifier, read_texts(data, settings))
        return Scoring(classifier.model, pretraining.evaluation(texts), _with_perplexity)
    classes = classifier.classes
    examples = read_labelled(
        data, settings, [*classes, *([] if is_bundle(target) else _numbers(classes))]
    )
    if settings.classes is None and not is_bundle(target):
        classes = _names_or_numbers(classes, examples)
    remedy = "Mend the row, or give the data's names for them, in that order, with --classes."
    recall = Recall(classes)

    def present(scores: dict[str, float]) -> dict[str, Any]:
        warn_of_unpredicted(recall.unpredicted, "this data")
        return {**scores, "examples": len(examples)}

    evaluation = classifier.eval(examples, targets(examples, classes, remedy), recall)
    return Scoring(classifier.model, evaluation, present)


def predict(
    target: Target, data: tuple[str, ...], settings: Predict, device: torch.device
) -> Iterator[dict[str, Any]]:
    classifier = _load(target, settings)
    if not (classes := classifier.classes):
        raise BadInput(
            f"{target.name} was pretrained as a language model, and has no classes. "
            "Train a classifier from it with --init-from."
        )
    numbers = [] if is_bundle(target) else _numbers(classes)
    examples = read_texts(data, settings, [*classes, *numbers])
    texts = classifier.encode(examples)
    # Every record has the same keys, as a CSV file needs.
    given = [key for key in ("id", "label") if any(getattr(e, key) for e in examples)]
    classifier.model.to(device)
    for start in range(0, len(examples), _TEXTS_AT_ONCE):
        some = slice(start, start + _TEXTS_AT_ONCE)
        rows = classifier.probabilities(texts[some], device).tolist()
        for example, row in zip(examples[some], rows, strict=True):
            yield {
                **{key: getattr(example, key) for key in given},
                "text": example.text,
                **({} if example.pair is None else {"text_pair": example.pair}),
                "prediction": classes[row.index(max(row))],
                "probability": round(max(row), 6),
                **{f"p({name})": round(p, 6) for name, p in zip(classes, row, strict=True)},
            }


def export(target: Target, out: Path) -> None:
    bundle = open_bundle(target, "classify")
    bundle.export(from_assets(bundle.assets).model, out)


def _load(target: Target, settings: Score) -> Classifier:
    if is_bundle(target):
        bundle = open_bundle(target, "classify")
        classifier = from_assets(bundle.assets, settings.max_tokens)
        bundle.load(classifier.model)
    else:
        classifier = _from_hub(target, settings.max_tokens or _HUB_TOKENS)
    if settings.classes is None:
        return classifier
    names = [name.strip() for name in settings.classes.split(",")]
    if not len(names) == len(set(map(label_key, names))) == len(classifier.classes):
        raise BadInput(
            f"--classes needs {len(classifier.classes)} different names, for these in order: "
            f"{', '.join(classifier.classes)}."
        )
    return dataclasses.replace(classifier, classes=names)


def _from_hub(target: Target, max_tokens: int) -> Classifier:
    refuse_choice_of_weights(target)
    encoder = load_encoder(target.name, HEAD)
    config: Any = encoder.model.eval().config
    if encoder.untrained or config.num_labels < 2:
        raise BadInput(
            f"{target.name} was not trained to choose among classes. "
            "Train it with `steadyrun train classify --model`."
        )
    if config.problem_type not in (None, "single_label_classification"):
        raise BadInput(
            f"{target.name} was trained for {config.problem_type}. "
            "Give a model that puts each text in one class."
        )
    return from_encoder(encoder, target.name, max_tokens)


def _numbers(classes: Sequence[str]) -> list[str]:
    return [str(number) for number in range(len(classes))]


def _names_or_numbers(classes: Sequence[str], examples: Sequence[Example]) -> Sequence[str]:
    """A hub model's data sets usually give the number of a class, and not its name."""
    labels = {example.label for example in examples}
    if not labels <= set(_numbers(classes)) or any(name.isdecimal() for name in classes):
        return classes
    console.say("Reading " + ", ".join(f"{n} as {name}" for n, name in enumerate(classes)) + ".")
    return _numbers(classes)


def _with_perplexity(scores: dict[str, float]) -> dict[str, Any]:
    return {**scores, "perplexity": math.exp(scores["loss"])}

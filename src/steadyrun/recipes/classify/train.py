"""`steadyrun train classify`: labelled texts, or unlabelled ones to pretrain on, as a job."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import steadyrun as sr
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.recipes.bundle import manifest
from steadyrun.recipes.classify import pretraining
from steadyrun.recipes.classify.adversarial import Objective
from steadyrun.recipes.classify.batches import Texts, collate
from steadyrun.recipes.classify.classifier import Classifier, count_labelled
from steadyrun.recipes.classify.example import Example
from steadyrun.recipes.classify.examples import read_labelled, read_texts
from steadyrun.recipes.classify.labels import find_classes, hold_out, is_uneven, targets
from steadyrun.recipes.classify.recall import Recall, UnpredictedClasses
from steadyrun.recipes.classify.settings import Train
from steadyrun.recipes.classify.start import Start
from steadyrun.recipes.job import Job, Request
from steadyrun.recipes.sets import best, val_sets

_USUALLY_HELD_OUT = 5000  # examples; at most a tenth
_NORM = 2.0  # in standard deviations of the embeddings; docs/classify.md has the measurement
_FEW_TO_SCORE = 200  # below this, accuracy is too coarse to pick weights by
_EVALS = 10  # per run


@dataclasses.dataclass(frozen=True)
class _Habits:
    """How a kind of model is trained unless the user says otherwise."""

    epochs: int
    least_steps: int  # a small data set needs more epochs
    batch_size: int
    lr: float
    group: int  # texts per forward pass on a CPU


_LSTM = _Habits(epochs=4, least_steps=300, batch_size=64, lr=2e-3, group=32)
_PRETRAINING = dataclasses.replace(_LSTM, lr=5e-3)
_ENCODER = _Habits(epochs=2, least_steps=100, batch_size=32, lr=3e-5, group=8)


def prepare(request: Request, settings: Train) -> Job:
    _check(settings)
    start = Start.of(request, settings)
    return _pretraining(request, start) if settings.pretrain else _classifying(request, start)


def _check(settings: Train) -> None:
    if settings.pretrain and (settings.adversarial != "none" or settings.unlabelled):
        raise BadInput(
            "--pretrain trains a language model on all of DATA. Leave out --adversarial and "
            "--unlabelled, which are for the classifier."
        )
    if settings.unlabelled and "vat" not in settings.adversarial:
        raise BadInput("Only vat learns from --unlabelled texts. Add --adversarial vat or at+vat.")
    if settings.norm is not None and settings.adversarial == "none":
        raise BadInput("--norm is the size of a perturbation. Choose one with --adversarial.")


def _classifying(request: Request, start: Start) -> Job:
    settings = start.settings
    examples = _with_text(read_labelled(request.data, settings))
    classes = find_classes(examples)
    examples, sets, fraction = _split(
        request, examples, lambda to: read_labelled(to, settings, classes)
    )
    remedy = "Mend the row, or add examples of that class to the training data."
    for held in sets.values():
        targets(held, classes, remedy)  # fails before a model is fetched
    extra = read_texts(settings.unlabelled, settings, classes) if settings.unlabelled else []
    extra = extra and _with_text(extra)

    classifier = start.build(classes, (example.whole for example in (*examples, *extra)))
    classifier = dataclasses.replace(classifier, pairs=examples[0].pair is not None)
    places = targets(examples, classifier.classes, "Give the run the data that it began with.")
    data = Texts(zip(classifier.encode(examples), places, strict=True), classifier.encode(extra))
    sizes = Counter(places).most_common()
    shown = ", ".join(f"{classifier.classes[place][:40]} ({n:,})" for place, n in sizes[:10])
    more = ", ..." if len(sizes) > 10 else ""
    console.say(f"Training on {len(sizes):,} classes: {shown}{more}")

    habits = _LSTM if start.is_lstm else _encoder_habits(classifier)
    norm = None if settings.adversarial == "none" else settings.norm or _norm(classifier, start)
    group = habits.group if request.device.type == "cpu" and not request.needs_one_pass else None
    objective = Objective(settings.adversarial, norm or 0.0, group)
    most = request.common.eval_examples
    recalls = {name: Recall(classifier.classes) for name in sets}
    job = _job(
        start,
        classifier,
        sr.Task(data, objective, count=count_labelled, collate=collate),
        {
            n: classifier.eval(e, targets(e, classifier.classes, remedy), recalls[n], most)
            for n, e in sets.items()
        },
        defaults={**_defaults(request, habits, len(data)), "val_fraction": fraction},
        goal=_goal(examples, sets),
        norm=norm,
    )
    return dataclasses.replace(job, hooks={"classes": sr.reporting(UnpredictedClasses(recalls))})


def _goal(examples: Sequence[Example], sets: Mapping[str, Sequence[Example]]) -> str:
    """Among uneven classes, accuracy and loss both favour a model that ignores the rare ones."""
    if is_uneven(examples):
        return "macro_f1:max"
    return "accuracy:max" if all(len(e) >= _FEW_TO_SCORE for e in sets.values()) else "loss:min"


def _pretraining(request: Request, start: Start) -> Job:
    examples = _with_text(read_texts(request.data, start.settings))
    examples, sets, fraction = _split(request, examples, lambda to: read_texts(to, start.settings))
    reader = start.build([], (example.whole for example in examples))
    data, most = pretraining.pieces(reader, examples), request.common.eval_examples
    return _job(
        start,
        reader,
        pretraining.task(data),
        {n: pretraining.evaluation(pretraining.pieces(reader, e), most) for n, e in sets.items()},
        defaults={**_defaults(request, _PRETRAINING, len(data)), "val_fraction": fraction},
        goal="loss:min",
    )


def _job(
    start: Start,
    classifier: Classifier,
    task: sr.Task,
    evals: Mapping[str, sr.Eval],
    *,
    defaults: Mapping[str, Any],
    goal: str,
    norm: float | None = None,
) -> Job:
    settings, classes = start.settings, list(classifier.classes)
    settled = {**start.architecture, "dropout": settings.dropout, "norm": norm}
    described = {**start.architecture, "classes": classes}
    if classifier.pairs:
        described["pairs"] = True
    return Job(
        model=classifier.model,
        tasks=task,
        evals=evals,
        defaults={**settled, **defaults, "best": best(evals, goal)},
        identity={
            **settled,
            **{name: getattr(settings, name) for name in ("pretrain", "adversarial", "max_words")},
            "classes": classes,
        },
        assets={**classifier.assets, **manifest("classify", **described)},
        freeze_names={"embeddings": ("*embedding*",)},
    )


def _with_text(examples: Sequence[Example]) -> list[Example]:
    if empty := [example for example in examples if not example.whole]:
        if len(empty) == len(examples):
            raise BadInput(f"{empty[0].where}: no example has a text. Check --text-column.")
        others = f", and {len(empty) - 1:,} more" if len(empty) > 1 else ""
        console.warn(f"{empty[0].where}: skipped this example, which has no text{others}.")
    return [example for example in examples if example.whole]


def _split(
    request: Request, examples: list[Example], read: Callable[[Sequence[str]], list[Example]]
) -> tuple[list[Example], dict[str, list[Example]], float]:
    """The examples to train on, the sets to score, and the share that was held out."""
    sets = {name: read(paths) for name, paths in val_sets(request).items()}
    fraction = request.common.val_fraction
    if fraction is None:
        fraction = 0.0 if sets else min(0.1, round(_USUALLY_HELD_OUT / len(examples), 6))
    if fraction and not sets:
        examples, held = hold_out(examples, fraction, request.chosen.get("seed", 0))
        if held:
            sets = {"val": held}
            console.say(f"Held out {len(held):,} examples as val.")
        else:
            console.warn("There are too few examples to hold any out, so nothing is scored.")
    return examples, sets, fraction


def _encoder_habits(classifier: Classifier) -> _Habits:
    """BERT's rate, and a higher one for narrow models, which need it."""
    width = classifier.model.get_input_embeddings().weight.shape[1]
    return dataclasses.replace(_ENCODER, lr=1e-4) if width < 512 else _ENCODER


def _norm(classifier: Classifier, start: Start) -> float:
    """An encoder's embeddings are not standardised, so the norm takes on their scale."""
    if start.is_lstm:
        return _NORM
    spread = classifier.model.get_input_embeddings().weight.std().item()
    return float(f"{_NORM * spread:.2g}")


def _defaults(request: Request, habits: _Habits, examples: int) -> dict[str, Any]:
    chosen = request.chosen
    batch_size = chosen.get("batch_size") or min(habits.batch_size, examples)
    per_epoch = examples / batch_size
    epochs = chosen.get("epochs") or max(habits.epochs, math.ceil(habits.least_steps / per_epoch))
    steps = chosen.get("steps")
    if not isinstance(steps, int):
        steps = math.ceil(epochs * per_epoch)
    return {
        "epochs": epochs,
        "batch_size": batch_size,
        "optimizer": "adamw",
        "lr": habits.lr,
        "schedule": "linear",
        "warmup": steps // 20,
        "weight_decay": 0.01,
        "clip": 1.0,
        "ema": round(1 - 1 / min(max(steps / 8, 2), 2000), 4),  # over an eighth of the run
        "eval_every": max(math.ceil(steps / _EVALS), 1),
    }

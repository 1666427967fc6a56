"""`steadyrun train qa`: fine-tune an encoder to point at answers."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import steadyrun as sr
from steadyrun.base import console, seeds
from steadyrun.errors import BadInput
from steadyrun.models.encoders import Encoder, load_encoder, rebuild_encoder
from steadyrun.recipes.bundle import manifest
from steadyrun.recipes.job import Job, Request
from steadyrun.recipes.qa.answering import HEAD, Answerer, Search
from steadyrun.recipes.qa.questions import Question, read_questions
from steadyrun.recipes.qa.settings import Train
from steadyrun.recipes.qa.windows import NO_ANSWER, Window
from steadyrun.recipes.sets import best, val_sets

T = TypeVar("T")

_EPOCHS, _BATCH_SIZE = 2, 16
_USUALLY_HELD_OUT = 1000  # questions, enough to tell F1 within about a point; at most a tenth


class Examples(list[T]):
    """Questions or their windows, identified by what the questions say and not where they lie."""

    def __init__(self, items: Sequence[T], questions: Sequence[Question]) -> None:
        super().__init__(items)
        keys = (seeds.key(q.text, q.passage, str(q.locate()), *q.answers) for q in questions)
        self.fingerprint = f"{seeds.key(*keys):016x}"


def prepare(request: Request, settings: Train) -> Job:
    questions = read_questions(request.data, settings)
    sets = {name: read_questions(paths, settings) for name, paths in val_sets(request).items()}
    fraction = request.common.val_fraction
    if fraction is None:
        fraction = 0.0 if sets else min(0.1, round(_USUALLY_HELD_OUT / len(questions), 4))
    abstain = any(not question.answers for question in questions)
    if fraction and not sets:
        questions, held = hold_out(questions, fraction)
        sets = {"val": held} if held else {}

    assets = request.assets
    encoder = rebuild_encoder(assets, HEAD) if assets else load_encoder(settings.model, HEAD)
    encoder.set_dropout(settings.dropout)
    search = Search.settle(settings, {"abstain": abstain}, encoder.positions)
    answerer = Answerer(encoder, search, one_pass=request.needs_one_pass)
    windows = _training_windows(questions, answerer, search)
    examples = request.common.eval_examples
    return Job(
        model=encoder.model,
        tasks=sr.Task(Examples(windows, questions), answerer.loss, collate=answerer.collate),
        evals={name: answerer.eval(Examples(held, held), examples) for name, held in sets.items()},
        defaults={
            **_recipe(request, encoder, len(windows)),
            "val_fraction": fraction,
            "best": best(sets, "f1:max"),
        },
        identity={"model": settings.model, "dropout": settings.dropout, **vars(search)},
        assets={**encoder.assets, **manifest("qa", **dataclasses.asdict(search))},
        freeze_names={"embeddings": ("*word_embeddings",)},
    )


def hold_out(
    questions: Sequence[Question], fraction: float
) -> tuple[list[Question], list[Question]]:
    """Split by passage, since a model that has trained on one finds its other questions easy."""
    counts = Counter(question.passage for question in questions)
    if len(counts) == 1:
        console.warn("All questions are about one passage, so none is held out. Give --val.")
    held, total = set(), 0
    for passage in sorted(counts, key=seeds.key)[:-1]:
        if total >= fraction * len(questions):
            break
        held.add(passage)
        total += counts[passage]
    return (
        [question for question in questions if question.passage not in held],
        [question for question in questions if question.passage in held],
    )


def _training_windows(
    questions: Sequence[Question], answerer: Answerer, search: Search
) -> list[Window]:
    windows: list[Window] = []
    dropped = []
    with console.progress("Tokenising", len(questions)) as advance:
        for question in questions:
            cut = answerer.cutter.cut(question)
            if question.answers and all(window.span == NO_ANSWER for window in cut):
                dropped.append(question)
            else:
                windows += cut
            advance(1)
    if dropped:
        first = dropped[0]
        cause = "fits in no window" if first.locate() else "is not in the passage"
        problem = f"{first.where}: the answer {first.answers[0][:60]!r} {cause}."
        if not windows:
            raise BadInput(f"{problem} No question is usable: answers must quote their passage.")
        console.warn(f"{problem} Such questions are left out of training: {len(dropped):,} in all.")
    if long := list(filter(answerer.cutter.is_long, questions)):
        console.warn(
            f"{long[0].where}: the question is too long, so its end is cut ({len(long):,} in all)."
        )
    if all(window.span == NO_ANSWER for window in windows):
        raise BadInput("No question has an answer to learn from. Check --answer-column.")

    unanswered = sum(not question.answers for question in questions)
    console.say(
        f"{len(questions) - len(dropped):,} questions"
        + (f" ({unanswered:,} with no answer)" if unanswered else "")
        + f" in {len(windows):,} windows of at most {search.window} tokens"
    )
    return windows


def _recipe(request: Request, encoder: Encoder, windows: int) -> dict[str, object]:
    """BERT's recipe for SQuAD, with a higher rate for narrow models, which need one."""
    chosen = request.chosen
    steps = chosen.get("steps")
    if not isinstance(steps, int):
        epochs = chosen.get("epochs") or _EPOCHS
        steps = math.ceil(epochs * windows / (chosen.get("batch_size") or _BATCH_SIZE))
    width = getattr(encoder.model.config, "hidden_size", 768)
    return {
        "epochs": _EPOCHS,
        "batch_size": _BATCH_SIZE,
        "optimizer": "adamw",
        "lr": min(round(5e-5 * (768 / width) ** 2, 5) or 1e-5, 3e-4),
        "schedule": "linear",
        "warmup": steps // 10,
        "weight_decay": 0.01,
        "clip": 1.0,
    }

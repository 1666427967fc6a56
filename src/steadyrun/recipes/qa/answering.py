"""From windows to a loss, and to the best span of each question."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import steadyrun as sr
from steadyrun.errors import BadInput
from steadyrun.models.encoders import Encoder, Head
from steadyrun.recipes.qa.metrics import squad_scores
from steadyrun.recipes.qa.questions import Question
from steadyrun.recipes.qa.settings import Spans
from steadyrun.recipes.qa.windows import Cutter, Window

HEAD: Head = "AutoModelForQuestionAnswering"

# Windows per forward pass. A CPU is as quick on a few, and a few of like length need no padding.
_CPU_GROUP, _DEVICE_GROUP = 4, 128


class Batch(TypedDict):
    windows: list[Window]
    inputs: dict[str, Tensor]  # each [windows, longest]
    allowed: Tensor  # the positions that an answer may start or end at
    spans: Tensor


@dataclass(frozen=True)
class Answer:
    text: str  # empty for none
    start: int | None  # in characters of the passage
    probability: float


@dataclass(frozen=True)
class Search:
    """The settings of `Spans`, with nothing left open."""

    window: int
    overlap: int
    answer_tokens: int
    abstain: bool

    @classmethod
    def settle(cls, settings: Spans, known: Mapping[str, Any], positions: int) -> "Search":
        """Each value from `settings`, else from `known`, else the usual one."""
        names = [field.name for field in dataclasses.fields(cls)]
        given = {name: value for name in names if (value := getattr(settings, name)) is not None}
        window = given.get("window", known.get("window", min(384, positions)))
        if window > positions:
            raise BadInput(f"This model reads at most {positions} tokens. Lower --window.")
        values = {"window": window, "overlap": window // 3, "answer_tokens": 30, "abstain": False}
        if window != known.get("window"):  # an overlap suits only the window it was chosen for
            known = {**known, "window": window, "overlap": window // 3}
        return cls(**{**values, **{name: known[name] for name in names if name in known}, **given})


class Answerer:
    """Everything between questions and an encoder's logits. It holds no weights."""

    def __init__(self, encoder: Encoder, search: Search, *, one_pass: bool = False) -> None:
        self.cutter = Cutter(encoder.tokenizer, search.window, search.overlap)
        self._search = search
        self._one_pass = one_pass
        self._padding = encoder.tokenizer.pad_token_id or 0
        self._has_types = getattr(encoder.model.config, "type_vocab_size", 0) > 1

    def collate(self, windows: Sequence[Window]) -> Batch:
        shape = len(windows), max(len(window.tokens) for window in windows)
        tokens = torch.full(shape, self._padding)
        types, present = torch.zeros_like(tokens), torch.zeros_like(tokens)
        allowed = torch.zeros(shape, dtype=torch.bool)
        allowed[:, 0] = True
        for row, window in enumerate(windows):
            length = len(window.tokens)
            tokens[row, :length] = torch.from_numpy(window.tokens)
            types[row, :length] = torch.from_numpy(window.types)
            present[row, :length] = 1
            allowed[row, window.first : window.first + len(window.characters)] = True
        inputs = {"input_ids": tokens, "attention_mask": present}
        if self._has_types:
            inputs["token_type_ids"] = types
        spans = torch.tensor([window.span for window in windows])
        return Batch(windows=list(windows), inputs=inputs, allowed=allowed, spans=spans)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(self._logits(model, batch), batch["spans"])

    def eval(self, questions: Sequence[Question], examples: int | None = None) -> sr.Eval:
        """Scores questions, each with all of its windows."""
        return sr.Eval(
            questions,
            self._answer_all,
            collate=self._collate_questions,
            count=lambda batch: len(batch["windows"]),
            metrics={"squad": squad_scores},
            examples=examples,
            write=True,
        )

    def answer(
        self, model: nn.Module, questions: Sequence[Question], device: torch.device
    ) -> Iterator[Answer]:
        batch = self._collate_questions(questions)
        batch["inputs"] = {name: tensor.to(device) for name, tensor in batch["inputs"].items()}
        batch["allowed"] = batch["allowed"].to(device)
        with torch.no_grad():
            return self._choose(batch, self._logits(model, batch))

    def _collate_questions(self, questions: Sequence[Question]) -> Any:
        cuts = [self.cutter.cut(question) for question in questions]
        batch = self.collate([window for windows in cuts for window in windows])
        return {**batch, "questions": list(questions), "counts": [len(cut) for cut in cuts]}

    def _answer_all(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits = self._logits(model, batch)
        return {
            "loss": F.cross_entropy(logits, batch["spans"]),
            "id": [question.id for question in batch["questions"]],
            "prediction": [answer.text for answer in self._choose(batch, logits)],
            "target": [list(question.answers) for question in batch["questions"]],
        }

    def _logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[windows, longest, 2]: the scores of each position as a start and as an end."""
        allowed = batch["allowed"]
        lengths = [len(window.tokens) for window in batch["windows"]]
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        size = len(order) if self._one_pass else _CPU_GROUP if allowed.is_cpu else _DEVICE_GROUP
        logits = torch.zeros(*allowed.shape, 2, device=allowed.device)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            longest = lengths[rows[-1]]
            out = model(**{name: each[rows, :longest] for name, each in batch["inputs"].items()})
            logits[rows, :longest] = torch.stack([out.start_logits, out.end_logits], -1).float()
        return logits.masked_fill(~allowed[..., None], -math.inf)

    def _choose(self, batch: Any, logits: Tensor) -> Iterator[Answer]:
        pairs = zip(batch["windows"], logits.cpu(), strict=True)
        for question, count in zip(batch["questions"], batch["counts"], strict=True):
            yield best_answer(question.passage, [next(pairs) for _ in range(count)], self._search)


def best_answer(passage: str, scored: Sequence[tuple[Window, Tensor]], search: Search) -> Answer:
    """The span with the highest sum of start and end logits over all the windows of a question."""
    best, answer = -math.inf, Answer("", None, 0.0)
    for window, logits in scored:
        if not (count := len(window.characters)):
            continue
        starts, ends = logits[window.first : window.first + count].unbind(-1)
        reach = min(search.answer_tokens, count)
        sums = starts[:, None] + F.pad(ends, (0, reach - 1), value=-math.inf).unfold(0, reach, 1)
        first, more = divmod(int(sums.argmax()), reach)
        if (score := float(sums[first, more])) > best:
            start, end = int(window.characters[first, 0]), int(window.characters[first + more, 1])
            text = passage[start:end].lstrip()  # some tokenizers count the space before a word
            best, answer = score, Answer(text.rstrip(), end - len(text), _chance(score, logits))

    # Every window that lacks the answer says "none", so only the least sure of them counts.
    none, logits = min(((float(each[0].sum()), each) for _, each in scored), key=lambda x: x[0])
    return Answer("", None, _chance(none, logits)) if search.abstain and none > best else answer


def _chance(score: float, logits: Tensor) -> float:
    return math.exp(score - float(logits.logsumexp(0).sum()))

"""The tasks and evaluations of a run's records."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import steadyrun as sr
from steadyrun.errors import BadInput
from steadyrun.models.causal import LanguageModel
from steadyrun.models.kernels.loss import IGNORED
from steadyrun.recipes.job import Request
from steadyrun.recipes.lm.chat import answers, batches
from steadyrun.recipes.lm.chat.answers import EXACT_MATCH, Answerer, Questions
from steadyrun.recipes.lm.chat.preference import DEFAULT_BETA, Reference
from steadyrun.recipes.lm.settings import Train
from steadyrun.text.records.encoding import Marked
from steadyrun.text.records.layout import ChatLayout
from steadyrun.text.records.sets import Example, Records


class _RecordTask(sr.Task):
    """Its logged rate counts the tokens of prompts too."""

    _rate_count = staticmethod(batches.count_read)


class RecordTraining:
    """`sets` are all that are trained on or scored."""

    def __init__(
        self,
        request: Request,
        settings: Train,
        model: LanguageModel,
        layout: ChatLayout,
        sets: Sequence[Records],
    ) -> None:
        few_shapes = bool(request.chosen.get("compile")) or request.device.type == "xla"
        self.collate = batches.Collate(
            model.packing_limit, request.needs_one_pass, model.positions if few_shapes else None
        )
        self._settings, self._layout, self._beta = settings, layout, settings.beta or DEFAULT_BETA
        pairs = [records for records in sets if records.is_pairs]
        self._reference = Reference(pairs, self.collate)
        self.hooks: dict[str, sr.Hook] = {"reference": self._reference} if pairs else {}
        self.identity: dict[str, Any] = {"beta": self._beta} if pairs else {}
        self.generates = f"/{EXACT_MATCH}:" in (request.chosen.get("best") or "")
        if self.generates and request.chosen.get("parallel") == "fsdp":
            raise BadInput(
                f"A sharded model cannot generate for its {EXACT_MATCH}. Give --best another score."
            )

    def task(self, records: Records, share: float) -> sr.Task:
        loss: Any
        if records.is_pairs:
            loss, count = self._reference.loss(records, self._beta), batches.count_records
        else:
            noise, vocab = self._settings.noise, self._layout.tokenizer.vocab_size
            loss = functools.partial(batches.answer_loss, noise=noise, vocab=vocab)
            count = batches.count_trained
        return _RecordTask(
            records,
            loss,
            count=count,
            collate=self.collate,
            share=share,
            unit="tokens",
        )

    def mixture(self, examples: Any) -> sr.Eval:
        """For a set that has windows of text among its records."""
        collate = functools.partial(_collate_mixed, self.collate)
        return sr.Eval(examples, batches.answer_loss, count=batches.count_trained, collate=collate)

    def questions(self, records: Records) -> Questions:
        return Questions(Answerer(self._layout, bool(records.template)), records)

    def eval(self, records: Records) -> sr.Eval:
        answerer = Answerer(self._layout, bool(records.template)) if self.generates else None
        if not records.is_pairs:
            return answers.evaluation(records, self.collate, answerer=answerer)
        loss, count = self._reference.loss(records, self._beta), batches.count_records
        return answers.evaluation(records, self.collate, loss=loss, count=count, answerer=answerer)


def _collate_mixed(collate: batches.Collate, examples: Sequence[Any]) -> batches.Batch:
    return collate([each if isinstance(each, Example) else _as_record(*each) for each in examples])


def _as_record(tokens: Any, targets: Any) -> Example:
    ids = np.append(tokens, max(targets[-1], 0))
    return Example(0, [Marked(ids, np.append(False, targets != IGNORED))])

"""The model that a run starts with: new, following `--init-from`, or as the run recorded it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models.encoders import load_encoder, rebuild_encoder, trained_classes
from steadyrun.recipes.bundle import is_bundle, open_bundle, read_manifest
from steadyrun.recipes.classify.classifier import (
    HEAD,
    LSTM,
    Classifier,
    from_encoder,
    from_vocabulary,
)
from steadyrun.recipes.classify.labels import in_order_of
from steadyrun.recipes.classify.lstm import Shape
from steadyrun.recipes.classify.settings import Train
from steadyrun.recipes.classify.vocabulary import Vocabulary
from steadyrun.recipes.job import Request, Target

_SHAPE = tuple(field.name for field in dataclasses.fields(Shape))
_DROPOUT = 0.3
_TOKENS, _PRETRAINING_TOKENS = 400, 40


@dataclass(frozen=True)
class Start:
    settings: Train  # with the model, its shape and its length filled in
    assets: Mapping[str, bytes]  # of this run's first start, or of --init-from; else empty
    resumed: bool

    @classmethod
    def of(cls, request: Request, settings: Train) -> "Start":
        assets = request.assets or _source_assets(request.common.init_from)
        earlier = read_manifest(assets) if assets else {}
        model = settings.model or earlier.get("model", LSTM)
        if assets and (model == LSTM) != (earlier["model"] == LSTM):
            origin = "This run" if request.assets else request.common.init_from
            raise BadInput(f"{origin} has the model {earlier['model']}. Leave out --model.")
        usual: dict[str, Any] = {
            "max_tokens": _PRETRAINING_TOKENS if settings.pretrain else _TOKENS
        }
        if model == LSTM:
            if request.common.init_from and not (assets or request.common.init_only):
                raise BadInput(
                    f"{request.common.init_from} is neither a run of `train classify` nor an "
                    "export of one, so its vocabulary is unknown. Give --init-from one of those."
                )
            usual |= {name: earlier.get(name, getattr(Shape, name)) for name in _SHAPE}
            usual["dropout"] = _DROPOUT
        elif given := [n for n in _SHAPE if getattr(settings, n) is not None]:
            raise BadInput(f"--{given[0].replace('_', '-')} is for the LSTM. Leave it out.")
        elif settings.pretrain:
            raise BadInput("--pretrain is for the LSTM. Leave it out, or leave out --model.")
        open_ = {name: value for name, value in usual.items() if getattr(settings, name) is None}
        settled = dataclasses.replace(settings, model=model, **open_)
        for name in _SHAPE:
            if name in earlier and earlier[name] != getattr(settled, name) and not request.assets:
                raise BadInput(
                    f"{request.common.init_from} has {name} = {earlier[name]}, and its weights "
                    f"fit no other. Leave out --{name.replace('_', '-')}."
                )
        return cls(settled, assets, bool(request.assets))

    @property
    def is_lstm(self) -> bool:
        return self.settings.model == LSTM

    @property
    def architecture(self) -> dict[str, Any]:
        names = ("model", "max_tokens", *(_SHAPE if self.is_lstm else ()))
        return {name: getattr(self.settings, name) for name in names}

    def build(self, classes: Sequence[str], texts: Iterable[str]) -> Classifier:
        """A model for `classes`. An LSTM's vocabulary takes in the words of `texts`."""
        known = read_manifest(self.assets)["classes"] if self.assets else []
        if not (self.assets or self.is_lstm):
            model = self.architecture["model"]
            classes = in_order_of(trained_classes(model), classes, model)
        elif set(known) <= set(classes):  # keep their places, and so their rows of the head
            classes = [*known, *(name for name in classes if name not in known)]
        elif not self.resumed:
            classes = in_order_of(known, classes, "The model of --init-from")
        return self._lstm(classes, texts) if self.is_lstm else self._encoder(classes)

    def _lstm(self, classes: Sequence[str], texts: Iterable[str]) -> Classifier:
        vocabulary = Vocabulary.from_assets(self.assets) if self.assets else Vocabulary()
        if not self.resumed:
            before = len(vocabulary.counts)
            vocabulary = vocabulary.extended(texts, self.settings.max_words)
            if len(vocabulary.counts) < 3:
                raise BadInput("The texts hold fewer than two words. Check --text-column.")
            new = f", {len(vocabulary.counts) - before:,} of them new" if self.assets else ""
            console.say(f"{len(vocabulary.counts) - 1:,} words in the vocabulary{new}")
        described = {**self.architecture, "classes": classes}
        return from_vocabulary(vocabulary, described, self.settings.dropout or 0.0)

    def _encoder(self, classes: Sequence[str]) -> Classifier:
        name = self.architecture["model"]
        if self.resumed:
            encoder = rebuild_encoder(self.assets, HEAD)
        else:
            encoder = load_encoder(
                name,
                HEAD,
                id2label=dict(enumerate(classes)),
                label2id={label: index for index, label in enumerate(classes)},
                problem_type="single_label_classification",
            )
        encoder.set_dropout(self.settings.dropout)
        return from_encoder(encoder, name, self.architecture["max_tokens"])


def _source_assets(source: str | None) -> Mapping[str, bytes]:
    if source is None:
        return {}
    path = Path(source)
    target = Target(str(path.parent if path.is_file() else path))
    return open_bundle(target, "classify").assets if is_bundle(target) else {}

"""A model with its tokenizer and classes: how it is built, rebuilt from assets, and scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import steadyrun as sr
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.models.encoders import Encoder, Head, rebuild_encoder
from steadyrun.recipes.bundle import read_manifest
from steadyrun.recipes.classify.batches import (
    NO_LABEL,
    Batch,
    Segmented,
    Texts,
    classify,
    collate,
    embed,
)
from steadyrun.recipes.classify.example import Example
from steadyrun.recipes.classify.lstm import LstmClassifier, LstmLanguageModel, Shape
from steadyrun.recipes.classify.recall import Recall
from steadyrun.recipes.classify.vocabulary import Vocabulary

LSTM = "lstm"
HEAD: Head = "AutoModelForSequenceClassification"

_EVAL_BATCH_SIZE = 64


@dataclass(frozen=True)
class Classifier:
    model: Any  # a module with the interface of a Hugging Face classifier
    tokenize: Callable[[str, str | None, int], list[int]]  # a text, its pair, the most to keep
    classes: Sequence[str]  # none for a language model
    max_tokens: int
    assets: Mapping[str, bytes]  # of the tokenizer and the encoder; the manifest is not among them
    pairs: bool | None = None  # whether it was trained on pairs of texts, if that is known

    def encode(self, examples: Sequence[Example]) -> list[list[int]]:
        """The tokens of each text, from its start."""
        texts = []
        with console.progress("Tokenising", len(examples)) as advance:
            for example in examples:
                if self.pairs is not None and self.pairs != (example.pair is not None):
                    raise BadInput(
                        f"{example.where}: the model is trained on "
                        f"{'pairs of texts' if self.pairs else 'single texts'}, and this is not "
                        f"one. Give --text-column {'FIRST,SECOND' if self.pairs else 'one column'}."
                    )
                texts.append(self.tokenize(example.text, example.pair, self.max_tokens))
                advance(1)
        if full := sum(len(tokens) == self.max_tokens for tokens in texts):
            console.say(
                f"{full:,} of {len(texts):,} texts fill the {self.max_tokens} tokens that are "
                "read (--max-tokens); any more of them is left out."
            )
        return texts

    def eval(
        self,
        examples: Sequence[Example],
        targets: Sequence[int],
        recall: Recall,
        most: int | None = None,
    ) -> sr.Eval:
        items = zip(self.encode(examples), targets, strict=True)
        return sr.Eval(
            Texts(sorted(items, key=lambda item: len(item[0]))),  # for less padding
            _score,
            count=count_labelled,
            collate=collate,
            metrics={"accuracy": accuracy, "macro_f1": macro_f1, "least_recall": recall},
            examples=most,
            batch_size=_EVAL_BATCH_SIZE,
        )

    @torch.no_grad()
    def probabilities(self, texts: Sequence[list[int]], device: torch.device) -> Tensor:
        """One row per text, on the CPU."""
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        found = torch.empty(len(texts), len(self.classes))
        for start in range(0, len(order), _EVAL_BATCH_SIZE):
            some = order[start : start + _EVAL_BATCH_SIZE]
            batch = collate([[(texts[index], NO_LABEL)] for index in some])
            batch = Batch._make(None if part is None else part.to(device) for part in batch)
            found[some] = _logits(self.model, batch).softmax(-1).cpu()
        return found


def from_vocabulary(
    vocabulary: Vocabulary, described: Mapping[str, Any], dropout: float = 0.0
) -> Classifier:
    """A new LSTM, as a manifest describes it. With no classes it is a language model."""
    shape = Shape(described["width"], described["hidden"], described["two_way"])
    counts, classes = list(vocabulary.counts.values()), described["classes"]
    model = (
        LstmClassifier(shape, counts, dropout, len(classes))
        if classes
        else LstmLanguageModel(shape, counts, dropout)
    )

    def tokenize(text: str, pair: str | None, most: int) -> list[int]:
        first = vocabulary.encode(text)
        if pair is None:
            return first[:most]
        # The longer text is cut first, and the unknown word stands between the two.
        second = vocabulary.encode(pair)
        first = first[: max((most - 1) // 2, most - 1 - len(second))]
        return [*first, 0, *second][:most]

    return Classifier(model, tokenize, classes, described["max_tokens"], vocabulary.assets())


def from_encoder(encoder: Encoder, name: str, max_tokens: int) -> Classifier:
    def tokenize(text: str, pair: str | None, most: int) -> list[int]:
        options = {"truncation": True, "max_length": min(most, encoder.positions)}
        if pair is None:
            return encoder.tokenizer.encode(text, **options) or [0]
        encoded = encoder.tokenizer(text, pair, **options)
        if "token_type_ids" not in encoded:
            return encoded["input_ids"] or [0]
        tokens = Segmented(encoded["input_ids"])
        tokens.segments = encoded["token_type_ids"]
        return tokens

    config: Any = encoder.model.config
    classes = [str(config.id2label[index]) for index in range(config.num_labels)]
    classifier = Classifier(
        encoder.model, tokenize, classes, min(max_tokens, encoder.positions), encoder.assets
    )
    _check_encoder(classifier, name)
    return classifier


def from_assets(assets: Mapping[str, bytes], max_tokens: int | None = None) -> Classifier:
    """The model of a run or an export. Its weights are yet to be loaded."""
    saved = read_manifest(assets)
    saved["max_tokens"] = max_tokens or saved["max_tokens"]
    if saved["model"] == LSTM:
        built = from_vocabulary(Vocabulary.from_assets(assets), saved)
    else:
        built = from_encoder(rebuild_encoder(assets, HEAD), saved["model"], saved["max_tokens"])
    return replace(built, pairs=saved.get("pairs", False))


@torch.no_grad()
def _check_encoder(classifier: Classifier, name: str) -> None:
    """Refuse a model that reads padded embeddings otherwise than bare ids, as decoders do."""
    model, training = classifier.model, classifier.model.training
    tokens = classifier.tokenize("A short text.", None, 4)
    batch = collate([[(tokens, NO_LABEL), (tokens * 2, NO_LABEL)]])
    try:
        alone = model.eval()(input_ids=torch.tensor([tokens]))["logits"]
        padded = classify(model, embed(model, batch), batch.mask)[:1]
        fits = torch.allclose(alone, padded, atol=1e-3)
    except (ValueError, NotImplementedError, TypeError):
        fits = False
    if not fits:
        raise BadInput(
            f"{name} is not an encoder: its predictions would depend on the padding. "
            "Give a model like BERT, RoBERTa or MiniLM."
        )
    model.train(training)


def count_labelled(batch: Batch) -> int:
    return int((batch.targets != NO_LABEL).sum())


def accuracy(prediction: Tensor, target: Tensor) -> float:
    return (prediction == target).double().mean().item()


def macro_f1(prediction: Tensor, target: Tensor) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    size = torch.cat([prediction, target]).bincount()
    hits = target[prediction == target].bincount(minlength=len(size))
    return (2 * hits.double() / size)[size > 0].mean().item()


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    return classify(model, embed(model, batch), batch.mask, segments=batch.segments)


def _score(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    logits = _logits(model, batch)
    loss = F.cross_entropy(logits, batch.targets)
    return {"loss": loss, "prediction": logits.argmax(-1), "target": batch.targets}

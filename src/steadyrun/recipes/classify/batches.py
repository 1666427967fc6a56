"""Token ids as data sets and padded batches, and a classifier's logits for them."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

NO_LABEL = -100

Item = tuple[list[int], int]  # a text's tokens, and its class or NO_LABEL


class Segmented(list[int]):
    """The tokens of a pair, for an encoder that is also told which text each belongs to."""

    segments: list[int]


class Batch(NamedTuple):
    tokens: Tensor  # padded on the right with 0
    mask: Tensor  # true at the real tokens
    targets: Tensor
    segments: Tensor | None = None  # BERT's token types


class Texts:
    """A data set. With `unlabelled` texts, each example brings one of them, drawn at random."""

    def __init__(self, items: Iterable[Item], unlabelled: Iterable[list[int]] = ()) -> None:
        self.items = list(items)
        self.unlabelled = [(tokens, NO_LABEL) for tokens in unlabelled]
        digest = xxhash.xxh3_64()
        for item in (*self.items, *self.unlabelled):
            digest.update(repr(item).encode())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> list[Item]:
        item = self.items[index]
        return [item, random.choice(self.unlabelled)] if self.unlabelled else [item]


def collate(examples: Sequence[Sequence[Item]]) -> Batch:
    texts, targets = zip(*(item for example in examples for item in example), strict=True)
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(texts)
    batch = Batch(torch.from_numpy(tokens), torch.from_numpy(mask), torch.tensor(targets))
    if not any(isinstance(text, Segmented) for text in texts):
        return batch
    segments = np.zeros_like(tokens)
    segments[mask] = np.concatenate([getattr(text, "segments", [0] * len(text)) for text in texts])
    return batch._replace(segments=torch.from_numpy(segments))


def embed(model: Any, batch: Batch) -> Tensor:
    embedded: Tensor = model.get_input_embeddings()(batch.tokens)
    return embedded


def classify(
    model: Any,
    embedded: Tensor,
    mask: Tensor,
    group: int | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    """Logits in fp32. With `group`, that many texts of like length go through at a time.

    Half of a shuffled batch is padding, and a CPU pays for all of it.
    """
    if group is None or len(mask) <= group:
        more = {} if segments is None else {"token_type_ids": segments}
        logits: Tensor = model(inputs_embeds=embedded, attention_mask=mask.long(), **more)["logits"]
        return logits.float()
    lengths, order = mask.sum(dim=1).sort(stable=True)
    parts = []
    for rows, sizes, at in zip(
        *(part.split(group) for part in (embedded.index_select(0, order), lengths, order)),
        strict=True,
    ):
        width = sizes[-1]
        types = None if segments is None else segments[at, :width]
        parts.append(classify(model, rows[:, :width], mask[at, :width], segments=types))
    return torch.cat(parts)[order.argsort()]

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


class Batch(NamedTuple):
    tokens: Tensor  # padded on the right with 0
    mask: Tensor  # true at the real tokens
    targets: Tensor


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
    return Batch(torch.from_numpy(tokens), torch.from_numpy(mask), torch.tensor(targets))


def embed(model: Any, batch: Batch) -> Tensor:
    embedded: Tensor = model.get_input_embeddings()(batch.tokens)
    return embedded


def classify(model: Any, embedded: Tensor, mask: Tensor, group: int | None = None) -> Tensor:
    """Logits in fp32. With `group`, that many texts of like length go through at a time.

    Half of a shuffled batch is padding, and a CPU pays for all of it.
    """
    if group is None or len(mask) <= group:
        logits: Tensor = model(inputs_embeds=embedded, attention_mask=mask.long())["logits"]
        return logits.float()
    lengths, order = mask.sum(dim=1).sort(stable=True)
    groups = (part.split(group) for part in (embedded.index_select(0, order), mask[order], lengths))
    parts = [
        classify(model, rows[:, : sizes[-1]], real[:, : sizes[-1]])
        for rows, real, sizes in zip(*groups, strict=True)
    ]
    return torch.cat(parts)[order.argsort()]

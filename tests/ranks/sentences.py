"""A small language model with all that makes several ranks hard.

Tied weights, blocks that fsdp gathers one at a time, rows that do not divide evenly, a head that
goes unused, and examples of uneven length.
"""

import os
import random
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr
from steadyrun.runtime import parallel

WORDS, WIDTH, PAD = 13, 8, -100


class Sentences:
    """Examples (tokens, targets, index). Those in `masked` have no target."""

    def __init__(self, size=37, seed=0, longest=12, masked=(), noise=True):
        draw = random.Random(seed)
        lengths = [3, longest, *(draw.randint(3, longest) for _ in range(size))][:size]
        self.texts = [(draw.randrange(WORDS) + torch.arange(n + 1)) % WORDS for n in lengths]
        self.masked, self.noise = masked, noise

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        tokens, targets = self.texts[index][:-1].clone(), self.texts[index][1:]
        if self.noise:
            tokens[0] = random.randrange(WORDS)
        return tokens, torch.full_like(targets, PAD) if index in self.masked else targets, index


def collate(examples):
    tokens, targets, indices = zip(*examples, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return pad(tokens, True), pad(targets, True, PAD), torch.tensor(indices)


def count(batch):
    return (batch[1] != PAD).sum()


class Model(nn.Module):
    def __init__(self, dropout=0.2, batch_norm=False, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True), nn.Dropout(dropout))
            for _ in range(2)
        )
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.Identity()
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.parity = nn.Linear(WIDTH, 1)  # fewer rows than ranks
        self.offsets = nn.Embedding(WORDS, 1, sparse=sparse)
        self.register_buffer("gain", torch.rand(WIDTH) + 0.5)
        self.register_buffer("shift", torch.rand(WIDTH), persistent=False)

    def forward(self, tokens):
        hidden = self.embedding(tokens) * self.gain + self.shift
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.norm(hidden.flatten(0, 1))


def next_word(model, batch):
    return F.cross_entropy(model.head(model(batch[0])), batch[1].flatten(), ignore_index=PAD)


def parity(model, batch):
    tokens, targets = batch[0], batch[1].flatten()
    scores = model.parity(model(tokens))[:, 0] + model.offsets(tokens).flatten()
    losses = F.binary_cross_entropy_with_logits(scores, (targets % 2).float(), reduction="none")
    return losses[targets != PAD].mean()


def task(loss=next_word, data=None, **options):
    return sr.Task(data or Sentences(), loss, count=count, collate=collate, **options)


def two_tasks():
    return {"words": task(), "parity": task(parity, Sentences(seed=2))}


def val(size=7):
    return {
        "val": sr.Eval(Sentences(size, 1, noise=False), next_word, count=count, collate=collate)
    }


def rank():
    return int(os.environ.get("RANK", 0))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def build(folder, *, model=None, **options):
    """Options that `sr.Config` does not take go to `sr.Run`."""
    names = sr.Config.__dataclass_fields__
    config = {"batch_size": 10, "log_every": 1, **{k: v for k, v in options.items() if k in names}}
    rest = {"optimizer": adamw, "tasks": task()} | {
        k: v for k, v in options.items() if k not in names
    }
    return sr.Run(folder, model or Model(), config=sr.Config(**config), **rest)


def fit(run):
    with (
        mock.patch.object(parallel, "_SMALLEST_UNIT", WIDTH**2),
        mock.patch("steadyrun.store.plot.save"),  # it takes longer than these runs
    ):
        return run.fit()


def train(folder, **options):
    """The final weights, as the script would find them in its model."""
    run = build(folder, **options)
    fit(run)
    return {name: tensor.numpy() for name, tensor in run.model.state_dict().items()}

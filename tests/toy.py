"""A small run that uses every kind of randomness and state.

In a test, `toy.run(folder, steps=20, ...)`. As a process, `spawn(*toy.command(folder, steps=20))`.
"""

import json
import random
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr


class Crash(BaseException):
    """Ends `fit()` as a kill would: nothing is saved, journaled or published."""


class Augmented(torch.utils.data.Dataset):
    """Examples (x, y, index), with noise from the generators of Python, NumPy and torch."""

    def __init__(self, size=37, seed=0, noise=0.05):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(size, 6, generator=generator)
        self.y = self.x[:, :2].sum(1, keepdim=True).tanh()
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(6) - 1.5
        return self.x[index] + self.noise * noise, self.y[index], index


def model(seed=0, dropout=0.2, batch_norm=False):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def on_step(step, action):
    """A hook that calls `action(run)` when `step` has been made."""

    def hook(run, event):
        if isinstance(event, sr.events.Step) and event.step == step:
            action(run)

    return hook


def crash(run):
    run._trainer.session.writer.wait()  # a real kill would end the writer's thread too
    raise Crash


def run(folder, *, crash_at=None, delay=0.0, **options):
    """Options that `sr.Config` does not take go to `sr.Run`. `delay` is slept at each step."""
    names = sr.Config.__dataclass_fields__
    config = {"batch_size": 10, "log_every": 1, **{k: v for k, v in options.items() if k in names}}
    arguments = {
        "optimizer": adamw,
        "tasks": sr.Task(Augmented(), loss),
        **{name: value for name, value in options.items() if name not in names},
    }
    hooks = dict(arguments.pop("hooks", {}))
    if delay:
        hooks["delay"] = sr.every(1, lambda run, event: time.sleep(delay))
    if crash_at is not None:
        hooks["crash"] = on_step(crash_at, crash)
    network = arguments.pop("model", None) or model()
    return sr.Run(folder, network, config=sr.Config(**config), hooks=hooks, **arguments)


def val():
    return {"val": Augmented(11, seed=1, noise=0)}


def command(folder, **options):
    """Arguments for Python. `val=True` adds an evaluation set; the rest is as for `run`."""
    return "-m", "tests.toy", folder, json.dumps(options)


if __name__ == "__main__":
    given = json.loads(sys.argv[2])
    run(sys.argv[1], evals=val() if given.pop("val", False) else None, **given).fit()

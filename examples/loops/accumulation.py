"""A loop with no loader: `get_batch()`, accumulated gradients, and a rate set by hand.

Usage: python examples/loops/accumulation.py [RUN]
"""

import math
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr

PASSES, ACCUMULATE = 120, 3


def get_batch():
    starts = rng.integers(len(tokens) - 5, size=16)
    windows = torch.stack([tokens[start : start + 5] for start in starts])
    return windows[:, :-1], windows[:, -1]


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = [F.cross_entropy(model(x), y) for x, y in (get_batch() for _ in range(4))]
    model.train()
    return sum(losses) / len(losses)


folder = sys.argv[1] if len(sys.argv) > 1 else "runs/accumulation"
torch.manual_seed(0)
rng = np.random.default_rng(0)
tokens = torch.randint(1, 3, (2000,)).cumsum(0) % 12
model = nn.Sequential(nn.Embedding(12, 8), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 12))
optimizer = torch.optim.AdamW(model.parameters())

loop = sr.Loop(folder, state={"model": model, "optimizer": optimizer, "rng": rng})
for i in loop.over(range(PASSES)):
    if i % 30 == 0:
        print(f"pass {i}: loss {estimate_loss():.3f}")
    x, y = get_batch()
    loss = F.cross_entropy(model(x), y)
    (loss / ACCUMULATE).backward()
    if (i + 1) % ACCUMULATE == 0:
        for group in optimizer.param_groups:
            group["lr"] = 0.03 * (1 + math.cos(math.pi * i / PASSES))
        optimizer.step()
        optimizer.zero_grad()
    loop.log(loss=loss)

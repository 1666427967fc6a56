"""One body and two heads: which digit is it, and what is in its hidden half?

Usage: python examples/two_tasks.py [RUN]
"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import steadyrun as sr

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
top, bottom = (pixels.float() / 16).chunk(2, dim=1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1))
        self.digit = nn.Linear(128, 10)
        self.bottom = nn.Linear(128, 32)


def name_it(model, batch):
    logits = model.digit(model.body(batch[0]))
    accuracy = (logits.argmax(1) == batch[1]).float().mean()
    return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": accuracy}


def complete_it(model, batch):
    return F.mse_loss(model.bottom(model.body(batch[0])), batch[1])


torch.manual_seed(0)
run = sr.Run(
    sys.argv[1] if len(sys.argv) > 1 else "runs/two-tasks",
    Model(),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
    tasks={
        # The first gets more steps while it is short of its aim; the second fades.
        "digit": sr.Task(
            (top[:1500], labels[:1500]), name_it, share=sr.shares.Adaptive("digit/accuracy", 0.9)
        ),
        "bottom": sr.Task(
            (top[:1500], bottom[:1500]), complete_it, share=sr.shares.moving(1.0, 0.1, rate=0.01)
        ),
    },
    # A set with a task's name is scored with that task's loss.
    evals={"digit": (top[1500:], labels[1500:]), "bottom": (top[1500:], bottom[1500:])},
    config=sr.Config(steps=600, batch_size=64, eval_every=100, best="digit/accuracy:max"),
)
print(f"accuracy {run.fit().best_score:.3f}")

"""Classify the handwritten digits that ship with scikit-learn. Kill it, and run it again.

Usage: python examples/digits.py [RUN]
"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset

import steadyrun as sr

pixels, labels = load_digits(return_X_y=True)
images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
labels = torch.tensor(labels)


class Noisy(Dataset):
    """Augmentation may draw on the global generators: each example gets a seed of its own."""

    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return images[index] + 0.1 * torch.randn(1, 8, 8), labels[index]


def loss(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).float().mean()}


torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
)
run = sr.Run(
    sys.argv[1] if len(sys.argv) > 1 else "runs/digits",
    model,
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
    tasks=sr.Task(Noisy(), loss),
    evals={"val": (images[1500:], labels[1500:])},
    config=sr.Config(epochs=8, batch_size=32, schedule="cosine", best="val/accuracy:max"),
)
print(f"accuracy {run.fit().best_score:.3f}")

"""An LSTM that carries its hidden state from batch to batch, and lowers its rate on a plateau.

Usage: python examples/loops/recurrent.py [RUN]
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr

SPAN = 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(12, 16), nn.Dropout(0.2))
        self.lstm, self.head = nn.LSTM(16, 16), nn.Linear(16, 12)

    def forward(self, tokens, hidden):
        output, hidden = self.lstm(self.embed(tokens), hidden)
        return self.head(output).flatten(0, 1), hidden


def evaluate():
    model.eval()
    with torch.no_grad():
        return F.cross_entropy(model(val[:-1], None)[0], val[1:].flatten()).item()


folder = sys.argv[1] if len(sys.argv) > 1 else "runs/recurrent"
torch.manual_seed(0)
train, val = (torch.randint(1, 3, (161, 8)).cumsum(0) % 12).split([129, 32])
model = Model()

loop = sr.Loop(folder, state={"model": model})
v = loop.variables(lr=20.0, best=math.inf, hidden=None)
for epoch in loop.over(range(6)):
    model.train()
    v.hidden, total = None, 0.0
    for start in loop.over(range(0, len(train) - 1, SPAN)):
        model.zero_grad()
        logits, hidden = model(train[start : start + SPAN], v.hidden)
        v.hidden = tuple(part.detach() for part in hidden)
        loss = F.cross_entropy(logits, train[start + 1 : start + SPAN + 1].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-v.lr)
        total += loss.item()
        loop.log(loss=loss)
    score = evaluate()
    print(f"epoch {epoch}: train {total * SPAN / len(train):.3f}, val {score:.3f}, lr {v.lr}")
    if score < 0.9 * v.best:
        v.best = score
    else:
        v.lr /= 4

"""Sharpness-aware minimisation: two passes in a step, and an optimizer inside an optimizer.

Usage: python examples/loops/sam.py [RUN]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import steadyrun as sr


class SAM(torch.optim.Optimizer):
    def __init__(self, parameters, radius, **options):
        super().__init__(parameters, options)
        self.radius, self.base = radius, torch.optim.SGD(self.param_groups, **options)

    @torch.no_grad()
    def step(self, closure):
        parameters = [p for group in self.param_groups for p in group["params"]]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        before = [p.clone() for p in parameters]
        for parameter in parameters:
            parameter.add_(parameter.grad * self.radius / (norm + 1e-12))
        with torch.enable_grad():
            closure()
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old)
        self.base.step()


class Noisy(Dataset):
    def __len__(self):
        return len(points)

    def __getitem__(self, index):
        return points[index] + 0.1 * torch.randn(2), int(points[index].prod() > 0)


def backward():
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


folder = sys.argv[1] if len(sys.argv) > 1 else "runs/sam"
torch.manual_seed(0)
points = torch.randn(200, 2)
loader = DataLoader(Noisy(), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
optimizer = SAM(model.parameters(), radius=0.05, lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)

loop = sr.Loop(folder, state={"model": model, "optimizer": optimizer, "scheduler": scheduler})
for epoch in loop.over(range(6)):
    for x, y in loop.over(loader):  # noqa: B007
        loss = backward()
        optimizer.step(backward)
        loop.log(loss=loss)
    scheduler.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

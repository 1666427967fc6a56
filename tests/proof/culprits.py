"""Scripts that each forget one kind of state. Usage: culprits.py run|loop KIND FOLDER [named]"""

import copy
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr

NAMES = {
    "counter": "model.calls",
    "buffer": "model.mean",
    "generator": "rng",
    "teacher": "teacher",
    "scheduler": "scheduler",
    "inner": "optimizer.base",
}


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.layer = kind, 0, nn.Linear(4, 1)
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.kind == "counter":
            self.calls += 1
        if self.kind == "buffer":
            self.mean.lerp_(x.mean(0), 0.1)
        self.seen = x.detach()  # changes too, and is written before anything reads it
        return self.layer(x - self.mean) * (1 + self.calls / 100)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.base = torch.optim.Adam(self.param_groups)

    def step(self):
        self.base.step()


def main(front, kind, folder, named=False, **options):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
    model, rng = Model(kind), np.random.default_rng(0)
    teacher = copy.deepcopy(model.layer)
    parameters = list(model.parameters())
    optimizer = Wrapper(parameters) if kind == "inner" else torch.optim.Adam(parameters, 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8) if kind == "scheduler" else None
    state = {"rng": rng, "teacher": teacher, "scheduler": scheduler, "mean": model.mean}
    state = {name: thing for name, thing in state.items() if named and thing is not None}

    def loss_of(model, batch):
        x, y = batch
        noise = rng.normal() if kind == "generator" else 0
        return F.mse_loss(model(x), y + noise + teacher(x).detach())

    def after_step(*hook_arguments):
        if kind == "teacher":
            teacher.weight.data.lerp_(model.layer.weight.data, 0.1)
        if scheduler:
            scheduler.step()

    if front == "run":
        config, hooks = sr.Config(steps=24, batch_size=4), {"after": sr.every(1, after_step)}
        task = sr.Task(data, loss_of)
        options |= {"optimizer": optimizer, "hooks": hooks, "state": state}
        sr.Run(folder, model, tasks=task, config=config, **options).fit()
        return
    loop = sr.Loop(folder, state={"model": model, "optimizer": optimizer, **state}, **options)
    for _ in loop.over(range(3)):
        for batch in loop.over(torch.utils.data.DataLoader(data, 4, shuffle=True)):
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step()
            loop.log(loss=loss)


if __name__ == "__main__":
    main(*sys.argv[1:])

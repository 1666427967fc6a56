"""A hook with state, which halves the rate on a plateau, and a command of one's own.

Usage: python examples/custom_hook.py [RUN]
While it runs: steadyrun send RUN forgive
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr


class HalveOnPlateau:
    def __init__(self):
        self.lowest = float("inf")

    def __call__(self, run, event):
        # An evaluation that does not count was asked for by the clock or by hand.
        if isinstance(event, sr.events.Evaluated) and event.counts:
            if event.scores["val/loss"] > 0.9 * self.lowest:
                run.send("set", lr=run.config.lr / 2)
            self.lowest = min(self.lowest, event.scores["val/loss"])

    def state_dict(self):
        return {"lowest": self.lowest}

    def load_state_dict(self, state):
        self.lowest = state["lowest"]


def log_weight_norm(run, event):
    run.log({"weight_norm": run.model[0].weight.detach().norm()})


torch.manual_seed(0)
x = torch.rand(1200, 1) * 6
y = x.sin() + 0.1 * torch.randn_like(x)
plateau = HalveOnPlateau()
run = sr.Run(
    sys.argv[1] if len(sys.argv) > 1 else "runs/hook",
    nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1)),
    optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.03),
    tasks=sr.Task((x[:1000], y[:1000]), lambda model, batch: F.mse_loss(model(batch[0]), batch[1])),
    evals={"val": (x[1000:], y[1000:])},
    hooks={"plateau": plateau, "norm": sr.reporting(sr.every(50, log_weight_norm))},
    config=sr.Config(steps=800, eval_every=100),
)


@run.command
def forgive(run, lowest: float = 1e9):
    plateau.lowest = lowest


run.fit()
print(f"final rate {run.config.lr:g}")

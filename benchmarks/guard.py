"""Show that the guard spares healthy runs, and how soon it catches true divergence.

    python benchmarks/guard.py [--seeds 3] [--only WORD]

Each healthy run is trained with the default guard and with `spike_factor=0`. The tables in
docs/divergence.md are this script's output. It exits with 1 if a healthy run differs, or a
divergence goes unnoticed.
"""

import argparse
import contextlib
import io
import json
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr

STEPS = 400
ONSET = 200  # the step after which something changes


class Clock:
    """A hook that tells the loss which step it is."""

    step = 0

    def __call__(self, run, event):
        self.step = event.step


def mlp(inputs=8, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def regression(noise=0.1):
    x = torch.randn(4000, 8)
    return x, x @ torch.randn(8, 1) / 3 + noise * torch.randn(4000, 1)


def classification():
    x = torch.randn(4000, 8)
    return x, (x @ torch.randn(8, 10)).argmax(1)


def squared(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def adam(lr=3e-3):
    return lambda model: torch.optim.Adam(model.parameters(), lr)


def sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def job(data, loss, model=None, optimizer=None, **rest):
    tasks = sr.Task(data, loss)
    return {"model": model or mlp(), "optimizer": optimizer or adam(), "tasks": tasks, **rest}


def at_onset(action):
    def hook(run, event):
        if isinstance(event, sr.events.Step) and event.step == ONSET:
            action(run)

    return {"hooks": {"onset": hook}}


def rare_class(share, batch_size):
    def make(clock):
        y = (torch.arange(4000) < share * 4000).float()[:, None]
        model = nn.Linear(8, 1)
        nn.init.zeros_(model.weight)
        nn.init.constant_(model.bias, math.log(share / (1 - share)))

        def loss(model, batch):
            return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

        return job((torch.randn(4000, 8) + y, y), loss, model, batch_size=batch_size)

    return make


def heavy_tails(degrees):
    def make(clock):
        x, y = regression(noise=0)
        noise = torch.distributions.StudentT(degrees).sample(y.shape)
        return job((x, y + noise), squared, batch_size=8)

    return make


def rare_claims(clock):
    x, y = regression()
    claims = (torch.rand_like(y) < 0.01) * torch.empty_like(y).log_normal_(3, 1)
    return job((x, claims), squared, batch_size=16)


def growing_targets(scale):
    def make(clock):
        def loss(model, batch):
            return F.mse_loss(model(batch[0]), batch[1] * scale(clock.step))

        return job(regression(), loss)

    return make


def added_term(clock):
    def loss(model, batch):
        first, second = model(batch[0]).split(1, 1)
        extra = 100 * F.mse_loss(second, batch[1].abs()) if clock.step >= ONSET else 0
        return F.mse_loss(first, batch[1]) + extra

    return job(regression(), loss, mlp(outputs=2))


def actor_critic(clock):
    """A corridor of six doors. Each right choice earns twice what the one before did."""

    def loss(model, batch):
        doors = torch.eye(6).expand(len(batch), 6, 6)
        logits, value = model(doors).split([2, 1], -1)
        policy = torch.distributions.Categorical(logits=logits)
        action = policy.sample()
        right = (action == torch.arange(6) % 2).float()
        rewards = right.cumprod(1) * 2.0 ** torch.arange(6) / 4
        reached = F.pad(right.cumprod(1)[:, :-1], (1, 0), value=1)
        advantage = rewards.flip(1).cumsum(1).flip(1) - value[..., 0]
        each = advantage.square() / 2 - policy.log_prob(action) * advantage.detach()
        return (each * reached).sum() / reached.sum()

    return job(torch.zeros(100, 1), loss, mlp(6, 3), batch_size=4)


def gan(clock):
    def fake(model, real):
        return model["g"](torch.randn(len(real), 4))

    def critic(model, real):
        made = fake(model, real).detach()
        return F.softplus(-model["d"](real)).mean() + F.softplus(model["d"](made)).mean()

    def maker(model, real):
        return F.softplus(-model["d"](fake(model, real))).mean()

    real = torch.randn(4000, 2) / 4 + 3
    tasks = {
        "d": sr.Task(real, critic, optimizers=["d"]),
        "g": sr.Task(real, maker, optimizers=["g"]),
    }
    return {
        "model": nn.ModuleDict({"g": mlp(4, 2), "d": mlp(2, 1)}),
        "optimizer": lambda model: {name: adam()(part) for name, part in model.items()},
        "tasks": sr.shares.round_robin(tasks),
    }


def bad_batch(factor):
    def make(clock):
        x, y = regression()
        y[ONSET * 16] *= factor
        tasks = sr.Task((x, y), squared, shuffle=False)
        return job((x, y), squared, batch_size=16, steps=240) | {"tasks": tasks}

    return make


def new_rate(data, loss, outputs, optimizer, lr):
    def make(clock):
        raising = at_onset(lambda run: run.send("set", lr=lr))
        return job(data(), loss, mlp(outputs=outputs), optimizer, **raising)

    return make


def ruined_weights(clock):
    def ruin(run):
        for parameter in run.model.parameters():
            parameter.data *= 10

    return job(regression(), squared, **at_onset(ruin))


def wrong_sign(clock):
    def loss(model, batch):
        value = squared(model, batch)
        return 2 * value.detach() - value if clock.step >= ONSET else value

    return job(regression(), loss, nn.Linear(8, 1), sgd(0.05))


HEALTHY = {
    "logistic regression, 0.5% positives, batch 8": rare_class(0.005, 8),
    "logistic regression, 0.1% positives, batch 8": rare_class(0.001, 8),
    "regression, noise of Student's t with 2 degrees": heavy_tails(2.0),
    "regression, Cauchy noise": heavy_tails(1.0),
    "regression on claims that are 99% zeros": rare_claims,
    "targets that grow fivefold at step 200": growing_targets(lambda s: 5 if s >= ONSET else 1),
    "targets that grow fiftyfold at step 200": growing_targets(lambda s: 50 if s >= ONSET else 1),
    "a curriculum that triples the targets every 100 steps": growing_targets(
        lambda step: 3 ** (step // 100)
    ),
    "a second loss term, weighted 100, from step 200": added_term,
    "actor-critic, with returns that grow": actor_critic,
    "a GAN": gan,
    "a classifier with a batch of 1": lambda clock: job(
        classification(), entropy, mlp(outputs=10), batch_size=1
    ),
}

DIVERGING = {
    "a target is NaN": bad_batch(math.nan),
    "a target is 10⁶ times too large": bad_batch(1e6),
    "SGD's rate goes from 0.05 to 1.5": new_rate(regression, squared, 1, sgd(0.05), 1.5),
    "Adam's rate goes from 0.003 to 3": new_rate(classification, entropy, 10, adam(), 3.0),
    "a hook multiplies the weights by 10": ruined_weights,
    "the gradient has the wrong sign": wrong_sign,
}


@dataclass
class Trained:
    losses: list
    weights: dict
    first_trouble: int | None
    first_rollback: int | None


def train(make, seed, **settings):
    torch.manual_seed(seed)
    made, troubles = make(clock := Clock()), []
    settings |= {name: made.pop(name) for name in ("batch_size", "steps") if name in made}

    def note(run, event):
        if isinstance(event, sr.events.Trouble):
            troubles.append(event.step)

    hooks = {"clock": clock, "note": note, **made.pop("hooks", {})}
    config = sr.Config(**{"steps": STEPS, "seed": seed, "log_every": 1, "rollbacks": 0, **settings})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with contextlib.suppress(sr.Diverged):
            sr.Run(folder, config=config, hooks=hooks, **made).fit()
        rows, journal = (
            [json.loads(line) for line in Path(folder, name).read_text().splitlines()]
            for name in ("metrics.jsonl", "journal.jsonl")
        )
    # With no rollbacks allowed, the run ends where the first would be.
    rollback = next((entry["step"] for entry in journal if entry["kind"] == "diverged"), None)
    losses = [row["loss"] for row in rows if row["loss"] is not None]
    return Trained(losses, made["model"].state_dict(), min(troubles, default=None), rollback)


def are_identical(one, other):
    same_weights = all(map(torch.equal, one.weights.values(), other.weights.values()))
    return same_weights and one.losses == other.losses


def delays(steps):
    if None in steps:
        return "no" if set(steps) == {None} else f"in {len(steps) - steps.count(None)} seeds"
    first, last = min(steps) - ONSET, max(steps) - ONSET
    return str(first) if first == last else f"{first} to {last}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds, failed = range(args.seeds), False

    print("| healthy run | largest jump | final loss, guard on | off | seeds with the same bits |")
    print("| --- | --- | --- | --- | --- |")
    for name, make in ((k, v) for k, v in HEALTHY.items() if args.only in k):
        on, off = ([train(make, s, **guard) for s in seeds] for guard in ({}, {"spike_factor": 0}))
        same = sum(map(are_identical, on, off))
        failed |= same < len(seeds)
        jump = max(
            run.losses[step] / statistics.median(map(abs, run.losses[step - 10 : step]))
            for run in off
            for step in range(10, len(run.losses))
        )
        final = [statistics.mean(x for run in runs for x in run.losses[-50:]) for runs in (on, off)]
        print(
            f"| {name} | {jump:,.0f}× | {final[0]:.6g} | {final[1]:.6g} | {same} of {len(seeds)} |",
            flush=True,
        )

    print("\n| fault, after step 200 | steps to the first warning | steps to the rollback |")
    print("| --- | --- | --- |")
    for name, make in ((k, v) for k, v in DIVERGING.items() if args.only in k):
        runs = [train(make, seed) for seed in seeds]
        warned = [run.first_trouble for run in runs]
        failed |= None in warned
        print(f"| {name} | {delays(warned)} | {delays([r.first_rollback for r in runs])} |")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

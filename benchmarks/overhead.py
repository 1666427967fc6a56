"""What the runner adds to a step of a tiny MLP on a TensorDataset, with its defaults on.

Both contenders are timed over the same span of steps, after a warm-up. `bare` is the usual loop
over a shuffling DataLoader; `indexing` is the leanest loop, which gathers each batch itself.
"""

import argparse
import itertools
import tempfile
import time

import pairs

WARMUP, BATCH = 200, 64


def parts():
    import torch
    from torch import nn

    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(8192, 64), torch.randint(10, (8192,)))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return data, model, loss, torch.optim.AdamW(model.parameters(), lr=1e-3)


def loop(steps, epoch):
    data, model, loss, optimizer = parts()
    batches = itertools.chain.from_iterable(epoch(data) for _ in itertools.count())
    for step, batch in enumerate(itertools.islice(batches, WARMUP + steps)):
        if step == WARMUP:
            began = time.perf_counter()
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return time.perf_counter() - began


def bare(steps):
    from torch.utils.data import DataLoader

    return loop(steps, lambda data: DataLoader(data, BATCH, shuffle=True))


def indexing(steps):
    import torch

    return loop(steps, lambda data: (data[rows] for rows in torch.randperm(len(data)).split(BATCH)))


def steadyrun(steps):
    import steadyrun as sr

    data, model, loss, optimizer = parts()
    calls, marks = itertools.count(), {}

    def marking(model, batch):  # a hook would add a cost of its own
        if (step := next(calls)) in (WARMUP, WARMUP + steps):
            marks[step] = time.perf_counter()
        return loss(model, batch)

    config = sr.Config(steps=WARMUP + steps + 1, batch_size=BATCH)
    with tempfile.TemporaryDirectory() as folder:
        sr.Run(
            folder, model, optimizer=optimizer, tasks=sr.Task(data, marking), config=config
        ).fit()
    return marks[WARMUP + steps] - marks[WARMUP]


CONTENDERS = {"steadyrun": steadyrun, "bare": bare, "indexing": indexing}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        pairs.report(ms=CONTENDERS[args.contender](args.steps) / args.steps * 1e3)
        return
    commands = {name: pairs.again("--contender", name) for name in CONTENDERS}
    results = pairs.compare(commands, args.rounds)
    print(pairs.HEADER)
    for peer in ("bare", "indexing"):
        print(results.row("a step of a tiny MLP", "ms", "steadyrun", peer, unit="ms"))


if __name__ == "__main__":
    main()

"""What `Loop` adds to a step of a tiny MLP, with its defaults on and the loss logged.

Both contenders run the same script over a shuffling DataLoader, and are timed over the same span
of steps, after a warm-up. The span holds the looks for unsaved state that come after the warm-up.
"""

import argparse
import math
import tempfile
import time

import pairs
from overhead import BATCH, WARMUP, parts


def train(steps, folder):
    from torch.utils.data import DataLoader

    import steadyrun as sr

    data, model, loss_of, optimizer = parts()
    loader, marks = DataLoader(data, BATCH, shuffle=True), {}
    loop = folder and sr.Loop(folder, state={"model": model, "optimizer": optimizer})
    over = loop.over if loop else iter
    for epoch in over(range(math.ceil((WARMUP + steps + 1) / len(loader)))):
        for i, batch in loop.enumerate(loader) if loop else enumerate(loader):
            if (step := epoch * len(loader) + i) in (WARMUP, WARMUP + steps):
                marks[step] = time.perf_counter()
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            if loop:
                loop.log(loss=loss)
    return marks[WARMUP + steps] - marks[WARMUP]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", choices=("Loop", "bare"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        with tempfile.TemporaryDirectory() as folder:
            seconds = train(args.steps, folder if args.contender == "Loop" else None)
        pairs.report(ms=seconds / args.steps * 1e3)
        return
    commands = {name: pairs.again("--contender", name) for name in ("Loop", "bare")}
    results = pairs.compare(commands, args.rounds)
    print(pairs.HEADER)
    print(results.row("a step of a tiny MLP", "ms", "Loop", "bare", unit="ms"))


if __name__ == "__main__":
    main()

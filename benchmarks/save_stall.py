"""The time that a save of weights and AdamW state adds to training.

That is the time of the steps from a save's beginning until it is written, less that of as many
steps with no save. The forward pass is first a wait, as on an accelerator, and then keeps every
core busy. Each contender's first save, which allocates its buffers, is shown apart. Only
steadyrun's saves are checksummed; torch.save's are not synced to the disk either.
"""

import argparse
import contextlib
import functools
import gc
import io
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Generator
from pathlib import Path

import pairs
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import steadyrun as sr

LAYERS = 48
PLAIN_STEPS = 2

# Resumed after each step with whether a save is being written; yields whether to begin one.
Experiment = Generator[bool, bool, None]


class Model(nn.Module):
    """Its gradients are made once, so that page faults in the backward pass add no noise."""

    def __init__(self, megabytes: float, forward: Callable[[], object]) -> None:
        super().__init__()
        rows = int(megabytes * 1e6 / 3 / 4 / LAYERS / 1024)
        self.weights = nn.ParameterList(torch.full((rows, 1024), n + 1.0) for n in range(LAYERS))
        self.gradients = [torch.randn(1024).repeat(rows, 1) for _ in range(LAYERS)]
        self.work = forward

    def forward(self) -> torch.Tensor:
        self.work()
        return GivenGradients.apply(self.gradients, *self.weights)


class GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(context, gradients, *weights):
        context.gradients = gradients
        return torch.ones(())

    @staticmethod
    def backward(context, _):
        return None, *(gradient.detach() for gradient in context.gradients)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def experiment(model: Model, busy_work: Callable[[], object], figures: pairs.Figures) -> Experiment:
    def plain_step():
        began = time.perf_counter()
        for _ in range(PLAIN_STEPS):
            yield False
        return (time.perf_counter() - began) / PLAIN_STEPS

    def added(step_seconds):
        began, steps, writing = time.perf_counter(), 1, (yield True)
        while writing:
            steps, writing = steps + 1, (yield False)
        return time.perf_counter() - began - steps * step_seconds

    yield False  # the first step makes the optimizer's state
    plain = yield from plain_step()
    figures["first"] = yield from added(plain)
    figures["waiting"] = yield from added(plain)
    model.work = busy_work
    figures["busy"] = yield from added((yield from plain_step()))


def with_steadyrun(model: Model, plan: Experiment, folder: Path) -> None:
    def hook(run, event):
        if plan.send(run._trainer.session.writer.busy):
            run.send("save")

    run = sr.Run(
        folder,
        model,
        optimizer=adamw,
        tasks=sr.Task(torch.zeros(8), lambda model, batch: model()),
        hooks={"experiment": sr.every(1, hook)},
        config=sr.Config(steps="forever", save_every="never", device="cpu"),
    )
    with contextlib.redirect_stderr(io.StringIO()):
        run.fit()


def with_peer(save: Callable[..., object], model: Model, plan: Experiment, folder: Path) -> None:
    optimizer, future = adamw(model), None
    for step in itertools.count():
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        if plan.send(future is not None and not future.done()):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            future = save(state, folder / str(step))


def async_save(state: dict[str, object], path: Path) -> object:
    return dcp.async_save(state, checkpoint_id=path, no_dist=True)


CONTENDERS = {
    "steadyrun": with_steadyrun,
    "DCP async_save": functools.partial(with_peer, async_save),
    "torch.save": functools.partial(with_peer, torch.save),
}


def products(seconds: float) -> Callable[[], None]:
    """Matrix products that take about this long."""
    matrix, out = torch.randn(1024, 1024), torch.empty(1024, 1024)

    def multiply(times: int) -> None:
        for _ in range(times):
            torch.mm(matrix, matrix, out=out)

    multiply(3)
    began = time.perf_counter()
    multiply(10)
    return functools.partial(multiply, max(round(10 * seconds / (time.perf_counter() - began)), 1))


def measure(name: str, args: argparse.Namespace, busy_work: Callable[[], None]) -> pairs.Figures:
    gc.collect()  # the last contender's model and buffers
    model, figures = Model(args.megabytes, lambda: time.sleep(args.forward)), {}
    next(plan := experiment(model, busy_work, figures))
    # The experiment's end stops the training, so no time goes on a last save.
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, contextlib.suppress(StopIteration):
        CONTENDERS[name](model, plan, Path(folder))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1500, help="of each save")
    parser.add_argument("--forward", type=float, default=1.0, help="seconds of a forward pass")
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--folder", help="on the disk to measure; else the temporary folder")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")
    busy_work = products(args.forward)
    contenders = {name: functools.partial(measure, name, args, busy_work) for name in CONTENDERS}
    results = pairs.compare(contenders, args.rounds)
    print(pairs.HEADER)
    cases = {"waiting": "the pass a wait", "busy": "CPU-bound", "first": "a start's first save"}
    for (figure, case), peer in itertools.product(cases.items(), list(CONTENDERS)[1:]):
        work = f"time that a save of {args.megabytes / 1000:g} GB adds, {case}"
        print(results.row(work, figure, "steadyrun", peer, unit="s"))


if __name__ == "__main__":
    main()

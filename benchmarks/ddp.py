"""Two ranks of steadyrun beside a hand-written DistributedDataParallel loop, both under torchrun.

Both train the same small transformer on the CPU with fused AdamW, clipping and one thread a rank,
and save nothing on the way. The first steps are not timed. `--parallel ordered` is timed beside
ddp, with one micro-batch a rank, and with the eight in all that it makes by default.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable

import pairs

RATE = 1e-3
WARM_STEPS = 3
VOCABULARY = 256


def build(args: argparse.Namespace):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(args.width, 4, 4 * args.width, 0.0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, args.width),
        nn.TransformerEncoder(layer, args.layers),
        nn.Linear(args.width, VOCABULARY),
    )
    examples = (WARM_STEPS + args.steps) * args.batch_size
    tokens, targets = torch.randint(VOCABULARY, (2, examples, args.context))
    return model, torch.utils.data.TensorDataset(tokens, targets)


def loss(model, batch):
    import torch.nn.functional as F

    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def adamw(model):
    import torch

    return torch.optim.AdamW(model.parameters(), RATE, fused=True)


def steadyrun(
    model, data, args: argparse.Namespace, tick: Callable[[], None], parallel="ddp", parts=None
) -> None:
    import steadyrun as sr

    micro = args.batch_size // (parts or args.ranks)
    settings = {"batch_size": args.batch_size, "micro_batch_size": micro, "parallel": parallel}
    sr.Run(
        args.folder,
        model,
        optimizer=adamw,
        tasks=sr.Task(data, loss),
        config=sr.Config(epochs=1, clip=1.0, device="cpu", **settings),
        hooks={"clock": sr.every(1, lambda run, event: tick())},
    ).fit()


def by_hand(model, data, args: argparse.Namespace, tick: Callable[[], None]) -> None:
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = adamw(model)
    for batch in DataLoader(data, args.batch_size // args.ranks, sampler=DistributedSampler(data)):
        loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()
    torch.distributed.destroy_process_group()


CONTENDERS = {
    "steadyrun": steadyrun,
    "hand-written DDP": by_hand,
    "ordered": functools.partial(steadyrun, parallel="ordered"),
    "ordered in 8 parts": functools.partial(steadyrun, parallel="ordered", parts=8),
}


def time_contender(args: argparse.Namespace) -> None:
    ends = []
    CONTENDERS[args.contender](*build(args), args, lambda: ends.append(time.perf_counter()))
    if os.environ["RANK"] == "0":
        tokens = args.steps * args.batch_size * args.context
        pairs.report(speed=tokens / (ends[-1] - ends[WARM_STEPS - 1]))


def launch(name: str, ranks: int) -> pairs.Figures:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        _, *script = pairs.again("--contender", name, "--folder", folder)
        return pairs.measure([*torchrun, "--", *script])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="how many are timed")
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        time_contender(args)
        return

    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    launchers = {name: functools.partial(launch, name, args.ranks) for name in CONTENDERS}
    results = pairs.compare(launchers, args.rounds)
    work = f"{args.ranks} ranks, {args.layers} layers of {args.width}"
    print(pairs.HEADER)
    work += f", {args.batch_size}×{args.context}"
    print(results.row(work, "speed", "steadyrun", "hand-written DDP", unit="tokens/s"))
    for name in ("ordered", "ordered in 8 parts"):
        print(results.row(f"{name}, beside ddp", "speed", name, "steadyrun", unit="tokens/s"))


if __name__ == "__main__":
    main()

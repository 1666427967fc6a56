"""Kill runs with SIGKILL at random moments, and check that each ends as if it never had been.

The runs save at every step or every few milliseconds. Every trainer is a fork of this process,
which has imported torch, so a start costs little and most kills land in a save or a recovery.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import tensorboard.compat.proto.event_pb2  # noqa: F401
import torch
import torch._dynamo  # the first optimizer would import it in every trainer
import torch.nn.functional as F
from torch import nn

import steadyrun as sr
from steadyrun.base import files
from steadyrun.control.journal import Journal
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder

STEPS = 80
MARGIN = 15  # no kill is aimed at the last steps, or a run might finish before it lands
FORK = multiprocessing.get_context("fork")


def train(folder: Path, seed: int, save_every: int | str, reached) -> None:
    """A run with dropout, batch norm, a patched table, an average, best weights and a change."""

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def hook(run, event):
        if isinstance(event, sr.events.Start | sr.events.Step):
            reached.value = event.step
        if isinstance(event, sr.events.Step) and event.step == STEPS // 2:
            run.send("set", lr=0.003)

    torch.manual_seed(seed)
    ids = torch.randint(2048, (500, 2))
    data = torch.utils.data.TensorDataset(ids, ids[:, 0] % 4)
    layers = nn.Flatten(), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 4)
    config = {"steps": STEPS, "batch_size": 8, "eval_every": 7, "anchor_every": 25, "ema": 0.9}
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):  # noqa: PTH123
        sr.Run(
            folder,
            nn.Sequential(nn.Embedding(2048, 16), *layers),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
            tasks=sr.Task(data, loss),
            evals={"val": torch.utils.data.Subset(data, range(16))},
            hooks={"soak": hook},
            config=sr.Config(**config, seed=seed, save_every=save_every, log_every=1),
        ).fit()


def start(*arguments, kill_at: int | None = None, delay: float = 0.0) -> bool:
    """Train; kill `delay` seconds after step `kill_at`, or the start for -1. True if killed."""
    reached = FORK.RawValue("i", -1)
    (trainer := FORK.Process(target=train, args=(*arguments, reached))).start()
    if kill_at is not None:
        while reached.value < kill_at and trainer.is_alive():
            time.sleep(0.001)
        time.sleep(delay)
        trainer.kill()
    trainer.join()
    if trainer.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"A trainer of {arguments[0]} failed with status {trainer.exitcode}.")
    return trainer.exitcode != 0


def outcome(path: Path) -> object:
    """The checksums of the last checkpoint and of the best weights, and every logged value."""
    shelf = CheckpointCatalog(folder := Folder(path))
    if damage := shelf.damage():
        sys.exit("\n".join(damage))
    sums = [
        (m.step, {name: [piece.checksum for piece in t.pieces] for name, t in m.tensors.items()})
        for m in (shelf.state_at(None), shelf.best())
    ]
    rows = [
        {k: v for k, v in row.items() if not k.endswith("_per_s") and not k.startswith("time/")}
        for row in metrics.read(folder.metrics)
    ]
    return sums, rows


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def is_mid_save(folder: Folder) -> bool:
    used = {
        name for manifest in CheckpointCatalog(folder).manifests.values() for name in manifest.files
    }
    present = {path.name for path in folder.checkpoints.glob("*.safetensors")}
    return bool(files.leftovers(folder.checkpoints) or present - used)


def soak(root: Path, seed: int, kills: int) -> tuple[Counter[str], float]:
    """What happened to one run, and its peak disk use as a multiple of an undisturbed one's."""
    draw, tally, peak = random.Random(seed), Counter(), 0
    whole, killed = root / f"whole-{seed}", root / f"killed-{seed}"
    arguments = killed, seed, (1, "2ms")[seed % 2]
    start(whole, seed, 10)
    for step in sorted(draw.randrange(STEPS - MARGIN) for _ in range(kills)):
        early = draw.random() < 0.25
        moment = {
            "kill_at": -1 if early else step,
            "delay": draw.uniform(0, 0.08 if early else 0.02),
        }
        tally["kills"] += start(*arguments, **moment)
        tally["mid-save"] += is_mid_save(Folder(killed))
        peak = max(peak, size(killed))
    start(*arguments)
    tally["identical"] += outcome(killed) == outcome(whole)
    tally["damaged"] += Journal(Folder(killed)).last("damage") is not None
    return tally, max(peak, size(killed)) / size(whole)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--kills", type=int, default=10, help="of each run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sr.Run  # noqa: B018  (imports the runner, once for all the forks)
    with tempfile.TemporaryDirectory() as root:
        tallies, peaks = zip(
            *(soak(Path(root), n, args.kills) for n in range(args.runs)), strict=True
        )
    total = sum(tallies, Counter())
    print(f"{total['kills']} SIGKILLs over {args.runs} runs; {total['mid-save']} cut a save short")
    print(f"identical: {total['identical']} of {args.runs}; found damage: {total['damaged']}")
    print(f"peak disk use: {max(peaks):.1f} times that of a finished run that was never killed")
    return int(total["identical"] < args.runs or total["damaged"] > 0)


if __name__ == "__main__":
    sys.exit(main())

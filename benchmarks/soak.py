"""Kill runs with SIGKILL at random moments, and check that each ends as if it never had been.

The runs save every few steps or milliseconds, keep a mirror, and take commands. After one kill in
five the folder is deleted too. Every trainer is a fork of this process, which has imported torch,
so a start costs little and most kills land in a save, a transfer or a recovery.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tensorboard.compat.proto.event_pb2  # noqa: F401
import torch
import torch._dynamo  # the first optimizer would import it in every trainer
import torch.nn.functional as F
from torch import nn

import steadyrun as sr
from steadyrun.base import files
from steadyrun.control.commands import Command, pending_commands
from steadyrun.control.inbox import Inbox
from steadyrun.control.journal import Journal
from steadyrun.store import metrics, plot
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder

STEPS = 40
MARGIN = 10  # no kill is aimed at the last steps, or a run might finish before it lands
FORK = multiprocessing.get_context("fork")


def train(folder: Path, seed: int, save_every: int | str, mirror, changes, reached) -> None:
    """A run with dropout, batch norm, a patched table, an average, best weights and a change.

    `changes` has weight decays by step, for an undisturbed run to do what commands did to another.
    """

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def hook(run, event):
        if isinstance(event, sr.events.Start | sr.events.Step):
            reached.value = event.step
            if event.step in changes:
                run.send("set", weight_decay=changes[event.step])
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
            hooks={"soak": hook} | ({"mirror": sr.Mirror(mirror)} if mirror else {}),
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
    whole, killed, mirror = (root / f"{name}-{seed}" for name in ("whole", "killed", "mirror"))
    arguments = killed, seed, (2, "2ms")[seed % 2], mirror, {}
    for step in sorted(draw.randrange(STEPS - MARGIN) for _ in range(kills)):
        early = draw.random() < 0.25
        moment = {
            "kill_at": -1 if early else step,
            "delay": draw.uniform(0, 0.08 if early else 0.02),
        }
        tally["kills"] += start(*arguments, **moment)
        tally["mid-save"] += is_mid_save(Folder(killed))
        tally["mid-transfer"] += any(path.is_file() for path in mirror.glob(".mirror/*/*"))
        peak = max(peak, size(killed))
        if draw.random() < 0.2:
            shutil.rmtree(killed, ignore_errors=True)
            tally["folders lost"] += 1
        elif draw.random() < 0.4 and Folder(killed).holds_run:
            values = {"weight_decay": round(draw.random(), 3)}
            Inbox(Folder(killed)).post(Command("set", values=values))
    start(*arguments)
    entries = Journal(Folder(killed)).entries
    standing = [due for due in pending_commands(entries) if due.command.values]
    start(whole, seed, 10, None, {due.step: due.command.values["weight_decay"] for due in standing})
    tally["commands"] += sum(entry.get("origin") == "send" for entry in entries)
    tally["identical"] += outcome(killed) == outcome(mirror) == outcome(whole)
    tally["damaged"] += any(entry["kind"] == "damage" for entry in entries)
    ratio = max(peak, size(killed)) / size(whole)
    for folder in (whole, killed, mirror):
        shutil.rmtree(folder)
    return tally, ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--kills", type=int, default=10, help="of each run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    plot.draw = lambda folder: b""  # a picture takes longer than a run
    with tempfile.TemporaryDirectory() as root:
        # One run in this process makes every import, once for all the forks.
        train(Path(root, "warm"), 0, 20, Path(root, "warm-mirror"), {}, FORK.RawValue("i"))
        tallies, peaks = zip(
            *(soak(Path(root), n, args.kills) for n in range(args.runs)), strict=True
        )
    total = sum(tallies, Counter())
    print(f"{total['kills']} SIGKILLs over {args.runs} runs; {total['mid-save']} cut a save short")
    print(", ".join(f"{k}: {total[k]}" for k in ("mid-transfer", "folders lost", "commands")))
    print(f"identical: {total['identical']} of {args.runs}; found damage: {total['damaged']}")
    print(f"peak disk use: {max(peaks):.1f} times that of a finished run that was never killed")
    return int(total["identical"] < args.runs or total["damaged"] > 0)


if __name__ == "__main__":
    sys.exit(main())

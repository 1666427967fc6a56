"""The checks. Each returns what it found, or raises."""

import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import steadyrun as sr
from scripts.gpu_check import children, measures
from steadyrun.step.update import Updater
from tests import support, toy

STEPS, KILLED_AT = 12, 8
SCRATCH = "--model scratch --layers 2 --width 64 --heads 2 --context 64 --sample-tokens 8"


@dataclass(frozen=True)
class Bench:
    place: Path
    device: str

    def train(self, recipe: str, data: str, flags: str, device: str | None = None) -> list[object]:
        """The words of a command. A model is named as in the place of the inputs."""
        words = flags.split()
        named = [self.place / word if (self.place / word).is_dir() else word for word in words]
        fixed = ["--steps", STEPS, "--batch-size", 16, "--micro-batch-size", 8, "--save-every", 3]
        fixed += ["--log-every", 1, "--device", device or self.device]
        return ["train", recipe, self.place / data, *fixed, *named]

    def lm(self, flags: str, device: str | None = None) -> list[object]:
        return self.train("lm", "text.txt", flags, device)

    def new_run(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="run-", dir=self.place))


def all_checks(bench: Bench) -> dict[str, Callable[[], str]]:
    """The slowest come last, so that it is they that miss out if the time runs out."""
    dropping, adapted = f"{SCRATCH} --dropout 0.1", "--model llama --lora 4 --sample-tokens 8"
    resumed = {
        "lm in fp32": bench.lm(f"{dropping} --precision fp32"),
        "lm in bf16": bench.lm(f"{dropping} --precision bf16 --ema 0.9"),
        "lm in fp16": bench.lm(f"{dropping} --precision fp16"),
        "LoRA, recomputed": bench.lm(f"{adapted} --recompute"),
        "LoRA on nf4": bench.lm(f"{adapted} --base-dtype nf4"),
        "classify, LSTM": bench.train("classify", "reviews.txt", "--width 16 --adversarial at"),
        "classify, encoder": bench.train("classify", "reviews.txt", "--model encoder"),
        "qa": bench.train("qa", "squad.json", "--model reader"),
        "ctr": bench.train("ctr", "shop.csv", "--buckets 50"),
    }
    with_compiler = bench.lm(f"{dropping} --layers 1 --compile --val-fraction 0")
    check = functools.partial
    return {
        **{
            f"kill and resume: {name}": check(resumes, bench, check(command, words))
            for name, words in resumed.items()
        },
        "kill and resume: Loop": check(resumes, bench, check(own_loop, bench.device)),
        "agrees with the CPU: fp32": check(agrees, bench, f"{SCRATCH} --optimizer adamw", "", 1e-3),
        "agrees with the CPU: bf16": check(agrees, bench, SCRATCH, "--precision bf16", 0.05),
        "agrees with the CPU: LoRA": check(agrees, bench, adapted, "", 1e-3),
        "agrees with the CPU: sampling": check(measured, bench, measures.next_tokens),
        "--recompute changes nothing": check(recomputes, bench, dropping),
        "peak memory against the estimate": check(measured, bench, measures.peak_memory),
        "training speed beside Trainer": check(measured, bench, measures.training_speed),
        "sampling speed beside generate": check(measured, bench, measures.sampling_speed),
        "--parallel ordered on two devices": check(ordered, bench, dropping),
        "kill and resume: --compile": check(resumes, bench, check(command, with_compiler)),
    }


def resumes(bench: Bench, train: Callable[[Path, int | None], None]) -> str:
    calm, killed = bench.new_run(), bench.new_run()
    children.call(train, calm, None)
    try:
        children.call(train, killed, KILLED_AT)
    except children.Killed:
        children.call(train, killed, None)
    step = support.journal(killed, "start")[-1]["step"]
    require(step > 0, "It was not resumed from a checkpoint.")
    require_identical(killed, calm)
    return f"resumed from step {step}, and ended identical"


def agrees(bench: Bench, flags: str, on_device: str, tolerance: float) -> str:
    here = trained(bench, bench.lm(f"{flags} --precision fp32 {on_device}"))
    on_cpu = trained(bench, bench.lm(f"{flags} --precision fp32", "cpu"))
    pairs = zip(losses(here), losses(on_cpu), strict=True)
    gap = max(abs(mine - theirs) for mine, theirs in pairs)
    found = f"the losses of {STEPS} steps differ by at most {gap:.1e}"
    require(gap <= tolerance, f"{found}, which is more than {tolerance:g}.")
    return found


def recomputes(bench: Bench, flags: str) -> str:
    require_identical(*(trained(bench, bench.lm(f"{flags} {x}")) for x in ("", "--recompute")))
    return "identical, with dropout"


def ordered(bench: Bench, flags: str) -> str:
    if bench.device != "cpu" and children.call(count_gpus) < 2:
        raise children.Skipped("needs two GPUs")
    words, two = bench.lm(f"{flags} --parallel ordered"), bench.new_run()
    children.call(supervised, [*words, "--nproc", 2, "--run", two])
    require_identical(two, trained(bench, words))
    return "identical to one process"


def measured(bench: Bench, measure: Callable[[Path, str], str]) -> str:
    return children.call(measure, bench.place, bench.device)


def trained(bench: Bench, words: list[object]) -> Path:
    children.call(command, words, run := bench.new_run(), None)
    return run


def losses(run: Path) -> list[float]:
    return [row["loss"] for row in support.rows(run) if row.get("loss") is not None]


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise children.Failed(otherwise)


def require_identical(run: Path, other: Path) -> None:
    (_, tensors), (_, others) = support.saved_bytes(run), support.saved_bytes(other)
    names = [name for name in tensors | others if tensors.get(name) != others.get(name)]
    require(not names, f"{len(names)} of {len(tensors)} tensors differ: {', '.join(names[:3])}")
    require(support.curve(run) == support.curve(other), "The curves differ.")
    require(bool(losses(run)), "Every step was skipped.")


# What follows runs in the children.


def die_at(step: int, now: int) -> None:
    if now == step:
        os.kill(os.getpid(), signal.SIGKILL)


def command(words: list[object], run: Path, killed_at: int | None) -> None:
    def update(updater, work, state, update=Updater.update):
        die_at(killed_at, work.step)
        update(updater, work, state)

    with mock.patch.object(Updater, "update", update), mock.patch("steadyrun.store.plot.save"):
        outcome = support.cli(*words, "--run", run, status=None)
    require(outcome.status == 0, outcome.err)


def supervised(words: list[object]) -> None:
    subprocess.run([sys.executable, "-m", "steadyrun", *map(str, words)], check=True, timeout=120)


def count_gpus() -> int:
    return torch.cuda.device_count()


def own_loop(device: str, run: Path, killed_at: int | None) -> None:
    random.seed(0)
    np.random.seed(0)
    model = toy.model(batch_norm=True).to(device)
    optimizer = toy.adamw(model)
    loader = torch.utils.data.DataLoader(toy.Augmented(), 8, shuffle=True)
    loop = sr.Loop(run, state={"model": model, "optimizer": optimizer}, save_every=3, log_every=1)
    for _ in loop.over(range(3)):
        for inputs, targets, _ in loop.over(loader):
            die_at(killed_at, loop.step)
            loss = toy.loss(model, (inputs.to(device), targets.to(device)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loop.log(loss=loss)

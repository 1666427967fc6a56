"""Compare the ways to train a classifier on SST-2, through the real command. Prints Markdown.

    python benchmarks/sst2.py TRAIN --dev DEV                 the table of methods
    python benchmarks/sst2.py TRAIN --dev DEV --encoder NAME  a pretrained encoder
    python benchmarks/sst2.py TRAIN --norms 1 2 3 5           norms, on a part of TRAIN

Each run picks its weights on a part of TRAIN that it holds out. DEV is only scored.
Any other flag goes to `steadyrun train`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

METHODS = ("none", "random", "at", "vat", "at+vat", "pretrained", "pretrained+at")


def steadyrun(*words: object) -> str:
    command = [sys.executable, "-m", "steadyrun", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)}\n{done.stderr}")
    return done.stdout


def train(args: argparse.Namespace, name: str, seed: int, *flags: object) -> Path:
    run = args.runs / f"{name}-{seed}"
    flags += tuple(args.more)
    steadyrun("train", "classify", args.train, *flags, "--run", run, "--seed", seed, "--threads", 1)
    return run


def on_dev(args: argparse.Namespace, run: Path) -> float:
    return float(json.loads(steadyrun("eval", run, args.dev, "--json"))["accuracy"])


def method(args: argparse.Namespace, name: str, seed: int) -> float:
    flags: list[object] = ["--adversarial", name]
    if name.startswith("pretrained"):
        source = train(args, "language-model", seed, "--pretrain")
        flags = ["--init-from", source, "--adversarial", name.partition("+")[2] or "none"]
    return on_dev(args, train(args, name, seed, *flags))


def encoder(args: argparse.Namespace, seed: int) -> float:
    return on_dev(args, train(args, Path(args.encoder).name, seed, "--model", args.encoder))


def norm(args: argparse.Namespace, size: float, seed: int) -> float:
    flags = ("--adversarial", "at", "--norm", size, "--val-fraction", 0.2)
    metrics = train(args, f"norm-{size:g}", seed, *flags) / "metrics.jsonl"
    return max(json.loads(row).get("val/accuracy", 0.0) for row in metrics.read_text().splitlines())


def rows(args: argparse.Namespace) -> dict[str, Callable[[int], float]]:
    if args.norms:
        return {f"norm {size:g}": partial(norm, args, size) for size in args.norms}
    if args.encoder:
        return {args.encoder: partial(encoder, args)}
    return {name: partial(method, args, name) for name in args.methods}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("train", help="labelled sentences to train on")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--dev", help="labelled sentences to score")
    goal.add_argument("--norms", type=float, nargs="+", help="compare these norms for at")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--encoder", help="train this Hugging Face encoder instead of the LSTM")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, help="keep the runs here; a second call carries on")
    args, more = parser.parse_known_args()
    args.more = more

    print("| training |", " | ".join(f"seed {seed}" for seed in args.seeds), "| mean |")
    print("| --- " * (len(args.seeds) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        args.runs = args.runs or Path(scratch)
        for name, measure in rows(args).items():
            scores = [measure(seed) for seed in args.seeds]
            cells = " | ".join(f"{score:.3f}" for score in (*scores, statistics.fmean(scores)))
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

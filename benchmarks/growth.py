"""Step time, memory and resume time at ten times the steps, and at ten times the corpus.

Also the start-up time of the commands that must be quick. A tiny model is used, so that the
runner's own costs are not hidden behind the model's.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import pairs

MODEL = "--model scratch --layers 1 --heads 2 --width 16 --context 16 --batch-size 4"
QUIET = "--optimizer adamw --schedule constant --log-every 1 --sample-every never --val-fraction 0"


def steadyrun(*words):
    return [sys.executable, "-m", "steadyrun", *map(str, words)]


def measure(text, run, steps, rounds):
    settings = [*MODEL.split(), *QUIET.split(), "--steps", steps]
    trained = pairs.measure(steadyrun("train", "lm", text, "--run", run, *settings))
    last = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()[-500:]]
    resumes = []
    for _ in range(rounds):  # a start that restores everything, makes one step and saves
        steps += 1
        command = steadyrun("resume", run, "--steps", steps + 1, "--max-time", "1ms")
        resumes.append(pairs.measure(["sh", "-c", '"$@"; test $? = 75', "sh", *command]))
    return (
        1e3 / statistics.median(row["steps_per_s"] for row in last),
        trained["peak_gib"],
        statistics.median(resume["seconds"] for resume in resumes),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text of about a megabyte")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["STEADYRUN_CACHE"] = str(scratch / "cache")
        print("| corpus | steps | a step, at the end | peak memory | resume, one step, save |")
        print("| --- | --- | --- | --- | --- |")
        for copies, steps in ((10, args.steps), (10, 10 * args.steps), (100, args.steps)):
            text, run = scratch / f"{copies}.txt", scratch / f"run-{copies}-{steps}"
            with text.open("wb") as corpus:
                for _ in range(copies):
                    with args.text.open("rb") as source:
                        shutil.copyfileobj(source, corpus)
            pairs.measure(steadyrun("train", "lm", text, "--run", run, *MODEL.split(), "--dry-run"))
            ms, gib, seconds = measure(text, run, steps, args.rounds)
            size = f"{text.stat().st_size / 1e6:.0f} MB"
            print(f"| {size} | {steps:,} | {ms:.2f} ms | {gib:.2f} GiB | {seconds:.2f} s |")

        print("\n| command | whole process |\n| --- | --- |")
        for words in (
            ["--help"],
            ["train", "lm", "--help"],
            ["status", run],
            ["send", run, "set", "lr=1"],
        ):
            seconds = statistics.median(
                pairs.measure(steadyrun(*words))["seconds"] for _ in range(5)
            )
            shown = " ".join("RUN" if word == run else word for word in words)
            print(f"| `steadyrun {shown}` | {seconds:.2f} s |")


if __name__ == "__main__":
    main()

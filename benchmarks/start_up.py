"""A whole run of one step, from the start of the process to its end, beside `import torch`.

The run trains the default model from scratch with no flag but its length, so it also scores,
samples, saves and draws its curve. Each has a new folder. The text is already tokenised, and Python
has compiled the package, as it does when pip installs it.
"""

import argparse
import compileall
import os
import sys
import tempfile
from pathlib import Path

import pairs

import steadyrun


def one_step(text):
    with tempfile.TemporaryDirectory() as run:
        flags = "--model", "scratch", "--steps", "1", "--run", run
        return pairs.measure([sys.executable, "-m", "steadyrun", "train", "lm", str(text), *flags])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text of about a megabyte")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    compileall.compile_dir(Path(steadyrun.__file__).parent, quiet=1)
    contenders = {
        "steadyrun": lambda: one_step(args.text),
        "`import torch`": [sys.executable, "-c", "import torch"],
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STEADYRUN_CACHE"] = cache
        one_step(args.text)
        results = pairs.compare(contenders, args.rounds)
    print(pairs.HEADER)
    print(results.row("a whole run of one step", "seconds", *contenders, unit="s"))


if __name__ == "__main__":
    main()

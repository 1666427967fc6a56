"""Run the speed benchmarks one after another. Leave the machine otherwise idle."""

import argparse
import subprocess
import sys
from pathlib import Path

WITHOUT_DATA = ("train_step", "sampling", "save_stall", "overhead", "loop_overhead", "ddp")
WITH_TEXT = ("time_to_loss", "tokenising", "growth", "start_up")
ON_RECORDS = ("intents", "instructions", "pairs", "predict")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with text/shakespeare.txt and chat/")
    data = parser.parse_args().data
    jobs = [(name,) for name in WITHOUT_DATA]
    jobs += [(name, data / "text" / "shakespeare.txt") for name in WITH_TEXT]
    jobs += [("records", data / "chat", row) for row in ON_RECORDS]
    failed = []
    for name, *arguments in jobs:
        print(f"\n## {name}\n", flush=True)
        if arguments and not arguments[0].exists():
            print(f"Left out: it needs {arguments[0]}. See `python benchmarks/{name}.py --help`.")
        elif subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]):
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

"""Run the speed benchmarks one after another. Leave the machine otherwise idle."""

import argparse
import subprocess
import sys
from pathlib import Path

WITHOUT_TEXT = ("train_step", "sampling", "save_stall", "overhead", "loop_overhead", "ddp")
WITH_TEXT = ("time_to_loss", "tokenising", "growth", "start_up")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds text/shakespeare.txt")
    text = parser.parse_args().data / "text" / "shakespeare.txt"
    failed = []
    for name in (*WITHOUT_TEXT, *WITH_TEXT):
        print(f"\n## {name}\n", flush=True)
        if name in WITH_TEXT and not text.is_file():
            print(f"Left out: it needs Tiny Shakespeare, from karpathy/char-rnn, as {text}.")
            continue
        script = Path(__file__).with_name(f"{name}.py")
        if subprocess.call([sys.executable, script, *([text] if name in WITH_TEXT else [])]):
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

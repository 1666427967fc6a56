"""Fine-tune distilgpt2 for about two minutes, and show it before and after.

It trains on the file that $TEXT names, else on the language reference that ships inside Python.
"""

import json
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

from steadyrun.base import console, files

RUNS = Path("runs")
SETTINGS = (
    "--model distilbert/distilgpt2 --context 128 --batch-size 2 --steps 200 --sample-tokens 60"
)


def python_reference() -> Path:
    RUNS.mkdir(exist_ok=True)
    path = RUNS / "python-reference.txt"
    # Some topics hold others whole, and what is held out must not have been trained on.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    path.write_text("\n\n".join(paragraphs), encoding="utf-8")
    return path


def show(run: Path) -> None:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    for title, row in (("Before", rows[0]), ("After", rows[-1])):
        scored = f": held-out loss {row['val/loss']:.3f}" if "val/loss" in row else ""
        print(f"\n{title}, at step {row['step']}{scored}")
        for line in (run / "samples" / f"step-{row['step']:08}.jsonl").read_bytes().splitlines():
            sample = json.loads(line)
            text = console.printable((sample["prompt"] + sample["text"]).rstrip())
            print(textwrap.indent(text, "    "))
    print(f"\nWrite more: .venv/bin/steadyrun generate {run} --prompt 'The'")


def main() -> int:
    own = os.environ.get("TEXT")
    text = Path(own).expanduser() if own else python_reference()
    # A run belongs to its text, so each text gets its own.
    run = RUNS / f"demo-{files.file_checksum(text)[:6]}" if text.is_file() else RUNS / "demo"
    prompt = [] if own else ["--sample-prompt", "A class definition"]
    words = ["train", "lm", str(text), "--run", str(run), *SETTINGS.split(), *prompt]
    print(
        f"$ steadyrun {shlex.join(words)}\nKill it at any time: `make demo` carries on.", flush=True
    )
    with subprocess.Popen([sys.executable, "-m", "steadyrun", *words]) as trainer:
        try:
            trainer.wait()
        except KeyboardInterrupt:  # the trainer has had it too, and is saving
            trainer.wait()
    if trainer.returncode == 0:
        show(run)
    return trainer.returncode


if __name__ == "__main__":
    sys.exit(main())

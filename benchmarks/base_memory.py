"""Peak resident memory of the command on random Llamas in bf16, per further parameter.

Two models differ only in their number of layers, so the difference leaves out Python, the
libraries and the tables. Each is trained for two steps, resumed, and sampled from.
Needs Linux, and 5 GB of disk at the usual size.
"""

import argparse
import json
import os
import string
import subprocess
import sys
import tempfile
from pathlib import Path

# Reports the peak of the command's process, and under fsdp the peak before the first step.
PROGRAM = """
import atexit, re, sys
from steadyrun.cli.main import main
from steadyrun.step.update import Updater

def report(what):
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(what, 1024 * int(peak), flush=True)

def update(*args, update=Updater.update):
    report("loading")
    update(*args)

Updater.update = update
atexit.register(report, "all")
main()
"""


def write_llama(folder: Path, layers: int, width: int) -> int:
    """Returns the number of its parameters."""
    import torch
    import transformers
    from safetensors.torch import save_file

    from steadyrun.text.tokenizer import character_tokenizer

    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 512 or 1,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(max(t.numel() for t in shapes.values()) + len(shapes))).bfloat16()
    tensors = {
        name: noise[start : start + t.numel()].view(t.shape) + (t.dim() == 1)
        for start, (name, t) in enumerate(shapes.items())
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in character_tokenizer(string.printable, with_end=True).files().items():
        (folder / name).write_bytes(content)
    return sum(tensor.numel() for tensor in tensors.values())


def peaks(words: list[object], stage: str = "all", ranks: int = 1) -> list[int]:
    with tempfile.TemporaryDirectory() as meeting:
        shared = {"WORLD_SIZE": str(ranks), "STEADYRUN_MEETING_PLACE": f"file://{meeting}/store"}
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", PROGRAM, *map(str, words)],
                env=os.environ | shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]
        outputs = [process.communicate()[0].splitlines() for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"steadyrun {words[0]} failed.")
    return [
        next(int(x.split()[1]) for x in lines if x.startswith(f"{stage} ")) for lines in outputs
    ]


def measure(model: Path, text: Path, case: str, args: argparse.Namespace) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as run:
        train = ["train", "lm", text, "--run", run, "--model", model, "--quiet"]
        train += ["--context", args.context, "--precision", "fp32"]
        train += ["--val-fraction", 0, "--sample-every", "never", "--log-every", 1]
        if case == "fsdp":
            train += ["--lora", 8, "--base-dtype", "fp32", "--batch-size", 2, "--steps", 1]
            return {"load": max(peaks([*train, "--parallel", "fsdp"], "loading", ranks=2))}
        train += ["--lora", 8, "--base-dtype", case, "--batch-size", 1, "--save-every", 1]
        found = {"train": peaks([*train, "--steps", 2])[0]}
        if not args.train_only:
            found["resume"] = peaks([*train, "--steps", 3])[0]
            found["generate"] = peaks(["generate", run, "--tokens", 2, "--base-dtype", case])[0]
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        print(f"{case}, {model.name}: losses {[row['loss'] for row in rows]}", file=sys.stderr)
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["auto", "nf4", "fp32", "fsdp"])
    parser.add_argument("--layers", type=int, nargs=2, default=[10, 20])
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--context", type=int, default=64, help="tokens in a step")
    parser.add_argument("--train-only", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (text := Path(name, "text.txt")).write_text(string.printable * 50)
        models = [Path(name, f"{layers}-layers") for layers in args.layers]
        few, many = (
            write_llama(m, n, args.width) for m, n in zip(models, args.layers, strict=True)
        )
        print(f"| base | work | {few:,} parameters | {many:,} | bytes per further parameter |")
        print("| --- | --- | --- | --- | --- |")
        for case in args.cases:
            small, large = (measure(model, text, case, args) for model in models)
            for work in small:
                sizes = f"{small[work] / 1e9:.2f} GB | {large[work] / 1e9:.2f} GB"
                further = (large[work] - small[work]) / (many - few)
                print(f"| {case} | {work} | {sizes} | {further:.2f} |", flush=True)


if __name__ == "__main__":
    main()

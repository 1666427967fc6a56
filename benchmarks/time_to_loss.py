"""Whole-process time to train a character model from scratch, beside nanoGPT's CPU recipe.

    python benchmarks/time_to_loss.py shakespeare.txt

Both train on the first 90% of the text and are scored on all of the last 10%, in windows of 64.
Each round has its own seed and an empty token cache. The baseline neither scores on the way nor
saves, so its time is if anything too short.
"""

import argparse
import itertools
import json
import math
import os
import sys
import tempfile
from pathlib import Path

import pairs

CONFIG = Path(__file__).parents[1] / "examples" / "shakespeare-char.toml"
TARGET = 1.898
CONTEXT, LAYERS, HEADS, WIDTH, BATCH, WARMUP = 64, 4, 4, 128, 12, 100


def baseline(text: Path, steps: int, seed: int) -> float:
    """AdamW at 1e-3, falling to 1e-4 along a cosine, in plain PyTorch. Gives the held-out loss."""
    import torch
    from torch import nn
    from torch.nn import functional as F

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
            self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
            self.expand = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
            self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

        def forward(self, x):
            qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(*qkv, is_causal=True)
            x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp_out(F.gelu(self.expand(self.norms[1](x))))

    torch.manual_seed(seed)
    characters = text.read_text(encoding="utf-8")
    ids = {character: token for token, character in enumerate(sorted(set(characters)))}
    data = torch.tensor([ids[character] for character in characters])
    train, held = data.tensor_split([int(0.9 * len(data))])

    tokens, positions = nn.Embedding(len(ids), WIDTH), nn.Embedding(CONTEXT, WIDTH)
    body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
    model = nn.ModuleList([tokens, positions, body])
    matrices = {name: p for name, p in model.named_parameters() if p.ndim == 2}
    for name, matrix in matrices.items():
        nn.init.normal_(matrix, std=0.02 / (math.sqrt(2 * LAYERS) if "_out" in name else 1))
    gains = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": list(matrices.values())}, {"params": gains, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1)

    def summed_loss(windows):
        inputs, targets = windows[:, :-1], windows[:, 1:]
        logits = body(tokens(inputs) + positions.weight[: inputs.shape[1]]) @ tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    windows = train.unfold(0, CONTEXT + 1, 1)
    for step in range(steps):
        fallen = max(0, step - WARMUP) / max(1, steps - WARMUP)
        cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * fallen)) / 2
        for group in optimizer.param_groups:
            group["lr"] = cosine * min(1, (step + 1) / WARMUP)
        batch = windows[torch.randint(len(windows), (BATCH,))]
        (summed_loss(batch) / (BATCH * CONTEXT)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    whole = held.unfold(0, CONTEXT + 1, CONTEXT)
    batches = [*whole.split(32), held[None, len(whole) * CONTEXT :]]
    with torch.no_grad():
        total = sum(summed_loss(batch).item() for batch in batches if batch.shape[1] > 1)
    return total / (len(held) - 1)


def steadyrun(text: Path, steps: int | None, seed: int) -> pairs.Figures:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STEADYRUN_CACHE"] = str(Path(folder, "cache"))
        run = Path(folder, "run")
        words = ["train", "lm", text, "--run", run, "--config", CONFIG, "--seed", seed]
        words += ["--steps", steps] if steps else []
        figures = pairs.measure([sys.executable, "-m", "steadyrun", *map(str, words)])
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return figures | {"loss": last["val/loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="Tiny Shakespeare, from karpathy/char-rnn")
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--steps", type=int, help="shorten both, to try the script")
    parser.add_argument("--baseline-seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.baseline_seed is not None:
        pairs.report(loss=baseline(args.text, args.steps or 2000, args.baseline_seed))
        return

    ours, theirs = itertools.count(1), itertools.count(1)
    contenders = {
        "steadyrun": lambda: steadyrun(args.text, args.steps, next(ours)),
        "baseline": lambda: pairs.measure(pairs.again("--baseline-seed", next(theirs))),
    }
    results = pairs.compare(contenders, args.rounds)
    print(pairs.HEADER)
    work = f"from scratch to loss {TARGET}"
    print(results.row(work, "seconds", "steadyrun", "baseline", unit="s", invert=True))
    losses = {name: [turns[name]["loss"] for turns in results.rounds] for name in contenders}
    for name, values in losses.items():
        print(f"\n{name}'s loss by seed: {', '.join(f'{value:.4f}' for value in values)}")
    if not args.steps and max(losses["steadyrun"]) > TARGET:
        sys.exit(f"steadyrun did not reach {TARGET}, so its time does not count.")


if __name__ == "__main__":
    main()

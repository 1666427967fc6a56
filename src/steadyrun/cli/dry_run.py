"""What `train --dry-run` prints."""

import re
from collections import defaultdict
from dataclasses import asdict

from torch import nn

import steadyrun as sr
from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.tools.dry_run import estimate


def show(run: sr.Run, *, as_json: bool) -> None:
    table = _parameter_table(run.model)
    found = estimate(run)
    if as_json:
        flags.print_json(asdict(found))
        return
    steps = "no fixed number of steps" if found.steps is None else f"{found.steps:,} steps"
    lines = [*table, "", f"{steps} of {found.per_step:,.0f} {found.unit}"]
    if found.steps is not None and found.epochs is not None:
        lines[-1] += (
            f": {found.steps * found.per_step:,.0f} {found.unit}, {found.epochs:.3g} epochs"
        )
    in_all = f", about {console.duration(found.seconds)} in all" if found.seconds else ""
    lines += [
        f"first loss: {found.loss:.4g}" if found.loss is not None else "the first batch is masked",
        f"time: {found.seconds_per_step:.3g} s a step{in_all}",
        f"disk: about {console.size(found.disk_bytes)} of checkpoints",
    ]
    flags.print_text("\n".join(lines))


def _parameter_table(model: nn.Module) -> list[str]:
    counts: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for name, parameter in model.named_parameters():
        # Repeated blocks share a row.
        for row in (re.sub(r"\.\d+(?=\.|$)", ".*", name.rpartition(".")[0] or name), "total"):
            counts[row][0] += parameter.numel()
            counts[row][1] += parameter.numel() * parameter.requires_grad
    counts["total"] = counts.pop("total")
    width = max(map(len, [*counts, "parameters"]))
    rows = [f"{name:<{width}} {n:>14,} {trained:>14,}" for name, (n, trained) in counts.items()]
    return [f"{'parameters':<{width}} {'all':>14} {'trainable':>14}", *rows]

"""Score a live run's checkpoints from another process, as they appear."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch import nn

from steadyrun.base import console, files
from steadyrun.control import lock
from steadyrun.control.journal import Journal
from steadyrun.control.status import status
from steadyrun.errors import Damaged
from steadyrun.restore import weights
from steadyrun.run import record
from steadyrun.step.evaluator import Evaluator, score_alone
from steadyrun.step.task import Eval
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder, Location
from steadyrun.store.manifest import Manifest

_POLL_SECONDS = 0.2
_REVIVAL_SECONDS = 30.0  # how long a dead trainer is given to be started again


def follow(
    run: Location,
    model: nn.Module,
    evals: Mapping[str, Eval],
    *,
    each: bool = False,
    which: Literal["latest", "ema"] | None = None,
    device: str = "auto",
    precision: str = "fp32",
) -> Iterator[dict[str, Any]]:
    """Yield `{"step": ..., "<set>/<metric>": ...}` for the newest checkpoint, or `each` in order.

    It ends with the run. Scores are kept under `evals/`, so a follower that is started again
    does not repeat them. By default averaged weights are scored, if the run has them.
    """
    folder = Folder.existing(run)
    evaluators = _evaluators(Journal(folder), evals)
    sets = {name: evaluator.fingerprint() for name, evaluator in evaluators.items()}
    path = folder.evals / f"follow-{files.checksum(ascii((sets, which)).encode())[:8]}.jsonl"
    done = {(row["step"], row.get("branch")) for row in metrics.read(path)}
    last_alive = time.monotonic()
    while True:
        current = status(run)  # first, so that the last checkpoint is never missed
        states = CheckpointCatalog(folder).states()
        waiting = [m for m in (states if each else states[-1:]) if (m.step, m.branch) not in done]
        if waiting:
            manifest = waiting[0]
            done.add((manifest.step, manifest.branch))
            if _load(folder, manifest, model, averaged=which != "latest"):
                row: dict[str, Any] = {"step": manifest.step}
                for name, evaluator in evaluators.items():
                    scores = score_alone(model, evaluator, device, precision)
                    row |= {f"{name}/{metric}": score for metric, score in scores.items()}
                metrics.append_report(path, {**row, "branch": manifest.branch})
                yield row
            continue
        if current.alive or lock.is_held(folder):
            last_alive = time.monotonic()
        elif current.state != "dead" or time.monotonic() - last_alive > _REVIVAL_SECONDS:
            return
        time.sleep(_POLL_SECONDS)


def _evaluators(journal: Journal, evals: Mapping[str, Eval]) -> dict[str, Evaluator]:
    """With the run's own seed and names, so that a set is scored as the run would score it."""
    start = journal.last("start")
    seed, legacy = start["identity"]["seed"] if start else 0, record.is_legacy(start)
    return {k: Evaluator(k, spec, seed, legacy=legacy) for k, spec in evals.items()}


def _load(folder: Folder, manifest: Manifest, model: nn.Module, *, averaged: bool) -> bool:
    try:
        state = weights.read_weights(folder, manifest, averaged=averaged)
    except (Damaged, OSError) as error:
        if (folder.checkpoints / manifest.name).exists():  # else it was only rotated away
            console.warn(f"Passing over step {manifest.step}: {error}.")
        return False
    weights.load_into(model, state, manifest, folder)
    return True

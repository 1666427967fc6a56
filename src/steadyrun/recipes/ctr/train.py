"""`steadyrun train ctr`: a click model, with sparse updates of its embeddings."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import nn

import steadyrun as sr
from steadyrun import readers
from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.recipes import optimizers
from steadyrun.recipes.bundle import is_bundle, manifest, open_bundle
from steadyrun.recipes.ctr import scoring
from steadyrun.recipes.ctr.adagrad import TableAdagrad
from steadyrun.recipes.ctr.clicks import Clicks, load_clicks
from steadyrun.recipes.ctr.columns import Columns, choose_columns
from steadyrun.recipes.ctr.models import Architecture, ClickModel
from steadyrun.recipes.ctr.settings import Train
from steadyrun.recipes.ctr.use import describe
from steadyrun.recipes.job import Job, OptimizerName, Request, Target
from steadyrun.recipes.sets import best, val_sets

_USUALLY_HELD_OUT = 100_000  # rows; at most a tenth
_NETWORK = ("model", "width", "hidden", "dropout")
_SAMPLE = 200_000  # rows from which the numbers' scales and the click rate are taken


def prepare(request: Request, settings: Train) -> Job:
    earlier, source = _source(request)
    if request.assets and not earlier:  # later versions may guess other roles
        earlier = describe(request.assets)[0]
    with console.quiet(True):
        first = readers.find_files(request.data)[0]
    columns = choose_columns(first, settings, earlier)
    console.say(columns.describe())
    rows = load_clicks(request.data, columns, settings)
    sets = {
        name: load_clicks(paths, columns, settings) for name, paths in val_sets(request).items()
    }
    fraction = request.common.val_fraction
    if fraction is None:
        fraction = 0.0 if sets else min(0.1, float(f"{_USUALLY_HELD_OUT / len(rows):.2g}"))
    if not sets and (held := min(math.ceil(fraction * len(rows)), len(rows) - 1)):
        rows, sets["val"] = rows.split(held)

    shape = _architecture(rows, columns, settings, source)
    console.say(f"{len(rows):,} rows to train on")
    defaults = _recipe(len(rows))
    batch_size = request.chosen.get("batch_size") or defaults["batch_size"]
    sizes = {name: getattr(shape, name) for name in (*_NETWORK, "buckets")}
    examples = request.common.eval_examples
    assets = manifest("ctr", columns=vars(columns), architecture=dataclasses.asdict(shape))
    return Job(
        # FSDP cannot reduce sparse gradients. Adagrad makes the same update from dense ones.
        model=ClickModel(shape, sparse=request.chosen.get("parallel") != "fsdp"),
        tasks=sr.Task(rows, scoring.log_loss, count=scoring.count, collate=scoring.collate),
        evals={name: scoring.evaluation(clicks, examples) for name, clicks in sets.items()},
        defaults={**defaults, **sizes, "val_fraction": fraction, "best": best(sets, "loss:min")},
        identity={**sizes, "table_lr_factor": settings.table_lr_factor},
        assets=assets,
        freeze_names={"embeddings": ("table.*",)},
        optimizer=functools.partial(_optimizers, settings.table_lr_factor, batch_size),
    )


def _source(request: Request) -> tuple[Columns, Architecture] | tuple[None, None]:
    """The click model of --init-from, whose rows mean something only with its hashes and bins."""
    name = request.common.init_from
    if name and request.assets:  # the source may be gone by now
        return describe(request.assets)
    if name and is_bundle(Target(name)):
        return describe(open_bundle(Target(name), "ctr").assets)
    return None, None


def _architecture(
    rows: Clicks, columns: Columns, settings: Train, source: Architecture | None
) -> Architecture:
    sample = rows.sample(_SAMPLE)
    clicks = int(sample["label"].sum())
    if len(sample) == len(rows) and clicks in (0, len(rows)):
        raise BadInput(
            f"{'Every' if clicks else 'No'} training row is a click, so there is nothing to learn. "
            f"Check the label ({columns.label}): --label-column and --positive set it."
        )
    if source is None:
        numbers = np.ma.masked_invalid(sample["numbers"].astype(np.float64))
        source = Architecture(
            categories=len(columns.categories),
            buckets=settings.buckets or _power_of_two(len(rows), 2**10, 2**18),
            means=numbers.mean(0).filled(0).tolist(),
            deviations=[each if each > 1e-9 else 1.0 for each in numbers.std(0).filled(0).tolist()],
            click_rate=(clicks + 1) / (len(sample) + 2),
        )
    elif (source.categories, len(source.means)) != (len(columns.categories), len(columns.numbers)):
        raise BadInput("The model of --init-from has other columns. Train on the same ones.")
    elif settings.buckets not in (None, source.buckets):
        raise BadInput(f"The model of --init-from has {source.buckets} buckets. Drop --buckets.")
    given = {name: getattr(settings, name) for name in _NETWORK}
    return dataclasses.replace(source, **{k: v for k, v in given.items() if v is not None})


def _recipe(rows: int) -> dict[str, Any]:
    """Few passes: a click model starts to memorise its rare categories in the second."""
    return {
        "epochs": 1 if rows > 100_000 else max(2, min(2000 // rows, 20)),
        "batch_size": _power_of_two(1.5 * math.sqrt(rows), 16, 8192),
        "optimizer": "adamw",
        "lr": 3e-3,
        "schedule": "linear",
        "warmup": 0,
        "weight_decay": 0.0,
        "clip": 0.0,
    }


def _optimizers(
    factor: float, batch_size: int, model: Any, name: OptimizerName, lr: float, weight_decay: float
) -> dict[str, torch.optim.Optimizer]:
    """`name` trains the network, and Adagrad the table."""
    chosen: dict[str, torch.optim.Optimizer] = {}
    network: nn.Module = model.network
    if any(parameter.requires_grad for parameter in network.parameters()):
        built = optimizers.build(network, name, lr, weight_decay)
        chosen |= built if isinstance(built, dict) else {"network": built}
    if model.table.weight.requires_grad:
        # As if each row had been seen some ten times, so that one example cannot move it far.
        prior = 1.6 / batch_size**2
        chosen["table"] = TableAdagrad(model.table.weight, lr, gain=factor, prior=prior)
    return chosen


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(max(1 << round(math.log2(near)), least), most)

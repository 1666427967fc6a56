"""Values for the settings that a run on records leaves open."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steadyrun.base import launcher
from steadyrun.models.causal import LanguageModel
from steadyrun.recipes.job import Request
from steadyrun.recipes.lm import defaults
from steadyrun.recipes.lm.settings import Train
from steadyrun.text.records.sets import Records

_SMALLEST_BATCH, _LARGEST_BATCH = 8, 64
_ENOUGH_STEPS = 200  # in an epoch; more records than that needs make the batch larger
_FEWEST_SCORED = 64  # records
_NARROW = 576  # the width on which twice the usual rate of adapters was measured to do better
_PAIRS_RATE = 0.1  # of the usual rate, since nothing but the reference holds the model back


def choose(
    request: Request,
    settings: Train,
    model: LanguageModel,
    train: Sequence[Records],
    scored: list[int],
) -> dict[str, Any]:
    """As for windows of the records' mean length."""
    costs = np.concatenate([records.costs(model.packing_limit > 0) for records in train])
    # Every rank gets a record, unless the batch must not depend on their number.
    count = len(costs)
    fewest = 1 if request.chosen.get("parallel") == "ordered" else launcher.place().size
    usual = max(
        _SMALLEST_BATCH, min(2 ** int(math.log2(count / _ENOUGH_STEPS + 1)), _LARGEST_BATCH)
    )
    batch = request.chosen.get("batch_size") or max(min(usual, count), fewest)
    request = replace(request, chosen={**request.chosen, "batch_size": batch})

    sizes = defaults.Sizes.of(model, math.ceil(costs.mean()), count, scored)
    values = defaults.plan(request, settings, sizes)
    if scored and request.common.eval_examples is None and values["eval_examples"] < _FEWEST_SCORED:
        request = replace(request, common=replace(request.common, eval_examples=_FEWEST_SCORED))
        values = defaults.plan(request, settings, sizes)
    if request.device.type != "cpu":  # its memory is a hard limit, so plan for the long records
        sizes = replace(sizes, context=math.ceil(np.quantile(costs, 0.9)))
    values |= defaults.micro_batch(request, settings, sizes, batch)
    if train[0].is_pairs:
        values["lr"] = float(f"{values['lr'] * _PAIRS_RATE:.2g}")
        if request.device.type == "cpu":  # in bf16 the first margins drown in rounding
            values["precision"] = "fp32"
    elif settings.lora and values["optimizer"] == "adamw" and model.head.shape[1] <= _NARROW:
        values["lr"] *= 2
    return values

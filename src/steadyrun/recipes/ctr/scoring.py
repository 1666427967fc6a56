"""Batches of records, their log loss, and how a set of them is scored."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import steadyrun as sr
from steadyrun.recipes.ctr.clicks import Clicks
from steadyrun.recipes.ctr.columns import Records
from steadyrun.recipes.ctr.metrics import auc

_EVAL_BATCH = 4096


def collate(records: Records) -> dict[str, Tensor]:
    kinds = {"label": np.float32, "numbers": np.float32, "codes": np.int64}
    return {name: torch.from_numpy(records[name].astype(kind)) for name, kind in kinds.items()}


def log_loss(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
    logits = model(batch["numbers"], batch["codes"])
    loss = F.binary_cross_entropy_with_logits(logits, batch["label"])
    # Ranked by logit, since a sigmoid rounds sure predictions into ties.
    return {"loss": loss, "prediction": logits, "target": batch["label"]}


def count(batch: dict[str, Tensor]) -> int:
    return len(batch["label"])


def evaluation(clicks: Clicks, examples: int | None = None) -> sr.Eval:
    return sr.Eval(
        clicks,
        log_loss,
        count=count,
        collate=collate,
        metrics={"auc": auc},
        examples=examples,
        batch_size=_EVAL_BATCH,
    )

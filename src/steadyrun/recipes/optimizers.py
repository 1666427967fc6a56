"""The optimizers that `--optimizer` names."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.recipes import muon
from steadyrun.recipes.job import OptimizerName
from steadyrun.runtime.torch_private import without_compiler


# Runs record the name of the class, so each has that of its base.
@without_compiler
class Adam(torch.optim.Adam):
    pass


@without_compiler
class AdamW(torch.optim.AdamW):
    pass


def build(model: nn.Module, name: OptimizerName, lr: float, weight_decay: float) -> Any:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name != "muon":
        return _stock(trained, name, lr, weight_decay)
    # Muon gets the hidden matrices, and AdamW the embeddings, output layers, biases and gains.
    hidden = muon.hidden_matrices(model)
    optimizers: dict[str, Optimizer] = {}
    if matrices := [p for p in trained if p in hidden]:
        optimizers["muon"] = muon.Muon(matrices, lr, weight_decay)
    else:
        console.warn("This model has no hidden matrix for Muon to train, so AdamW trains it all.")
    if rest := [p for p in trained if p not in hidden]:
        optimizers["adamw"] = _stock(rest, "adamw", lr, weight_decay)
    return optimizers


def _stock(trained: list[nn.Parameter], name: str, lr: float, weight_decay: float) -> Optimizer:
    groups = [  # biases and gains do not decay
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    fused = all(parameter.device.type in ("cpu", "cuda") for parameter in trained)
    if name == "sgd":
        return torch.optim.SGD(groups, lr, momentum=0.9, fused=fused)
    if name == "adafactor":
        if hasattr(trained[0], "device_mesh"):
            raise BadInput("Adafactor needs whole matrices. Use --parallel ddp, or adamw.")
        return torch.optim.Adafactor(groups, lr)
    kind = AdamW if name == "adamw" else Adam
    return kind(groups, lr, betas=(0.9, 0.95), fused=fused)

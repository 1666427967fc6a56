"""The optimizers that `--optimizer` names."""

from typing import Any

import torch
from torch import nn

from steadyrun.errors import BadInput
from steadyrun.recipes import muon
from steadyrun.recipes.job import OptimizerName


def build(model: nn.Module, name: OptimizerName, lr: float, weight_decay: float) -> Any:
    if name == "muon":
        return muon.build(model, lr, weight_decay)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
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
    kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return kind(groups, lr, betas=(0.9, 0.95), fused=fused)

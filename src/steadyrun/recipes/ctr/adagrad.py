"""Adagrad for a table of embeddings. It has no momentum, so a row that was not read stays as it is.

torch's own offers a weight decay, which a live `set` would turn on and which fails on sparse
gradients.
"""

from typing import Any

import torch
from torch import Tensor

from steadyrun.runtime.torch_private import without_compiler


@without_compiler
class TableAdagrad(torch.optim.Optimizer):
    """Steps at `gain` times the rate. `prior` is added to every sum of squared gradients."""

    def __init__(self, table: Tensor, lr: float, *, gain: float, prior: float) -> None:
        super().__init__([table], {"lr": lr, "gain": gain, "prior": prior})
        # Made now, so that the checkpoint of step 0 holds it and later ones write only changes.
        self.state[table]["squares"] = torch.zeros_like(table)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (table,) = group["params"]
        gradient, squares = table.grad, self.state[table]["squares"]
        if gradient is None:
            return
        rate = group["lr"] * group["gain"]
        if gradient.is_sparse:
            gradient = gradient.coalesce()  # each row once, so no sum depends on an order
            (rows,), values = gradient.indices(), gradient.values()
            squares[rows] = sums = squares[rows].addcmul_(values, values)
            table[rows] = table[rows].addcdiv_(values, (sums + group["prior"]).sqrt_(), value=-rate)
        else:
            sums = squares.addcmul_(gradient, gradient)
            table.addcdiv_(gradient, (sums + group["prior"]).sqrt_(), value=-rate)

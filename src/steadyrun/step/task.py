"""What the user plugs in: data with a loss to train on, or to score."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from steadyrun.errors import BadInput
from steadyrun.runtime import torch_private
from steadyrun.shares import Adaptive

Loss = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Task:
    """Data to train on. `loss(model, batch)` returns a mean, or a dict of means with "loss".

    `count(batch)` is how many things the mean is over: examples by default. `unit` names them
    in the logged rate, as in "tokens". `collate(examples)` makes a batch. `share` weighs this
    task against the others: a number, a function of the step, or `shares.Adaptive`.
    `optimizers` names those that step on this task's loss: all by default.
    """

    data: Any
    loss: Loss
    _: KW_ONLY
    count: Callable[[Any], Any] | None = None
    collate: Callable[[Any], Any] | None = None
    share: float | Callable[[int], float] | Adaptive = 1.0
    shuffle: bool = True
    unit: str | None = None
    optimizers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        # A criterion, such as nn.CrossEntropyLoss(), is a function of (output, target).
        if not callable(self.loss) or isinstance(self.loss, torch_private.LossModule):
            raise BadInput("Expected Task(data, loss), with loss a function of (model, batch).")
        if self.optimizers is not None:
            names = [self.optimizers] if isinstance(self.optimizers, str) else self.optimizers
            is_list = isinstance(names, list | tuple | set) and len(names) > 0
            if not is_list or not all(isinstance(name, str) for name in names):
                raise BadInput('Expected optimizers as a list of their names, such as ["d"].')
            object.__setattr__(self, "optimizers", tuple(names))


@dataclass(frozen=True)
class Eval:
    """Data to score. `loss`, `count` and `collate` default to those of `task`.

    In a dict that `loss` returns, single numbers are means, and values with one entry per example
    are outputs. A metric is a torchmetrics object or `function(prediction, target)`, given the
    outputs of those names for the whole set. `examples` scores a fixed, seeded subset. `write`
    saves the outputs under the run's `evals/`.
    """

    data: Any
    loss: Loss | None = None
    _: KW_ONLY
    task: str | None = None
    count: Callable[[Any], Any] | None = None
    collate: Callable[[Any], Any] | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    examples: int | None = None
    batch_size: int | None = None
    write: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.metrics, Mapping) or not all(map(callable, self.metrics.values())):
            raise BadInput("Expected metrics as a dict of functions or torchmetrics objects.")
        if any(size is not None and size < 1 for size in (self.examples, self.batch_size)):
            raise BadInput("Expected examples and batch_size of at least 1.")


def sort_result(result: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a loss function returned, as means and per-example outputs."""
    if not isinstance(result, Mapping):
        if not _is_single(result):
            raise BadInput(
                f"The loss function returned {_describe(result)}. Expected a mean (a tensor with "
                'one element), or a dict of means with the key "loss".'
            )
        result = {"loss": result}
    means, outputs = {}, {}
    for name, value in result.items():
        if _is_single(value) and (name == "loss" or not getattr(value, "ndim", 0)):
            means[name] = value
        elif name == "loss":
            raise BadInput(f'The "loss" is {_describe(value)}. Expected a mean over the batch.')
        elif value is not None:
            outputs[name] = value
    return means, outputs


def counted(count: Callable[[Any], Any] | None, batch: Any, examples: int) -> float:
    number = examples if count is None else count(batch)
    if not _is_single(number) or not 0 <= float(number) < math.inf:
        raise BadInput(f"count returned {number!r}. Expected one number, zero or more.")
    return float(number)


def _is_single(value: Any) -> bool:
    return (
        value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, numbers.Real)
    )


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"

"""Running out of memory, with the remedies that suit what was being done."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from steadyrun.errors import Error

Stage = Literal["weights", "pass", "update", "unknown"]

_SIGNS = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")  # MPS, CPU, XLA
_DOING: dict[Stage, str] = {
    "weights": " The model's weights do not fit.",
    "pass": " A forward or backward pass does not fit.",
    "update": " The optimizer's state does not fit.",
    "unknown": "",
}
_IN_ANY_MODEL = {"pass": ["recompute activations (--recompute, for a language model)"]}
_SHARD = "share the model among several devices with --parallel fsdp"


class OutOfMemory(Error):
    """`examples` is the size of the pass that did not fit. `more` are a recipe's own remedies."""

    def __init__(
        self,
        device: torch.device,
        stage: Stage,
        examples: int = 0,
        more: Sequence[str] | None = None,
    ) -> None:
        super().__init__(device, stage, examples, more)
        self.device, self.stage, self.examples = device, stage, examples
        self._more = _IN_ANY_MODEL.get(stage, ()) if more is None else more

    def __str__(self) -> str:
        remedies = "; or ".join(self._remedies())
        doing = _DOING[self.stage]
        return f"Out of memory on {self.device}.{doing} {remedies[0].upper()}{remedies[1:]}."

    def _remedies(self) -> list[str]:
        if self.stage == "weights":
            return [*self._more, _SHARD]
        if self.stage == "update":
            return [*self._more, "train fewer parameters", "use --optimizer adafactor", _SHARD]
        if self.examples == 1:
            return [*self._more, "shorten the examples, since a pass has only one", _SHARD]
        below = f" below {self.examples}" if self.examples else ""
        return [f"lower --micro-batch-size{below}, which leaves the batch as it is", *self._more]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    )


@contextlib.contextmanager
def during(stage: Stage, device: torch.device, examples: int = 0) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise OutOfMemory(device, stage, examples) from error
        raise

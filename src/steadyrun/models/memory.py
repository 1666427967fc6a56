"""The memory of a training pass, counted by running it on tensors that have sizes and no values."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun.models.causal import LanguageModel
from steadyrun.runtime import torch_private
from steadyrun.runtime.devices import autocast, borrowed_generators


def pass_bytes(
    model: LanguageModel, shape: tuple[int, int], device: torch.device, precision: str
) -> int | None:
    """The peak of a forward and backward pass over tokens of `shape`, beyond weights and gradients.

    None if the model looks at values to decide what to compute, as a mixture of experts may.
    """
    fake = torch_private.fake_tensors()
    with fake:
        stand_ins = {id(t): _like(t, device) for t in (*model.parameters(), *model.buffers())}
    try:
        twin = copy.deepcopy(model, stand_ins)
        with fake:
            return measure(twin, torch.zeros(shape, dtype=torch.long, device=device), precision)
    except Exception:  # a model's own code may fail on such tensors in any way
        return None


def measure(model: LanguageModel, tokens: Tensor, precision: str) -> int:
    """As `pass_bytes`, on tensors of any kind."""
    for parameter in model.parameters():
        if parameter.requires_grad:  # as an earlier micro-batch leaves it
            parameter.grad = torch.zeros_like(parameter)
    with borrowed_generators(), torch.enable_grad(), _Tally() as tally:
        with autocast(precision, tokens.device):
            loss = model.loss(tokens, tokens)
        loss.backward()
    return int(tally.peak)


class _Tally(torch_private.DispatchMode):
    """Follows the memory that operators allocate, until each piece is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), how: Any = None) -> Any:
        result = operator(*args, **how or {})
        given = _storages([args, list((how or {}).values())])
        for key, storage in _storages(result).items():
            if key not in given:  # else it is a view, or a change in place
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _free(self, size: int) -> None:
        self.held -= size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    if isinstance(values, list | tuple):
        return {key: storage for value in values for key, storage in _storages(value).items()}
    if isinstance(values, Tensor):
        return {id(storage := values.untyped_storage()): storage}
    return {}


def _like(tensor: Tensor, device: torch.device) -> Tensor:
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(stand_in, tensor.requires_grad) if is_parameter else stand_in

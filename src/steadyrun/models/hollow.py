"""Build a model without its weights, each of which is read or drawn when it is wanted.

So a frozen base is never whole in fp32, and a rank under fsdp reads only its own rows.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from steadyrun.models.gpt2 import GPT2, Architecture
from steadyrun.models.wrapper import Wrapper
from steadyrun.runtime import deferred

M = TypeVar("M", bound=nn.Module)

_SMALLEST = 1 << 16  # entries; constructors compute some smaller parameters in place
_TYPES = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}


@dataclass(frozen=True)
class InFile:
    path: Path
    name: str
    shape: tuple[int, ...]
    code: str  # of its type

    def read(self, rows: slice, *, transposed: bool = False) -> Tensor:
        """The file is opened anew, so that its pages are let go together with the result."""
        tensor: Tensor = safe_open(self.path, framework="pt").get_tensor(self.name)
        tensor = tensor.T if transposed else tensor
        return tensor[rows] if tensor.dim() else tensor


def list_tensors(paths: Iterable[Path]) -> dict[str, InFile]:
    found = {}
    for path in paths:
        file = safe_open(path, framework="pt")
        for name in file.keys():  # noqa: SIM118
            entry = file.get_slice(name)
            found[name] = InFile(path, name, tuple(entry.get_shape()), entry.get_dtype())
    return found


def matrix_type(tensors: Mapping[str, InFile]) -> str:
    """The narrowest type that holds every matrix exactly."""
    types = {_TYPES.get(t.code) for t in tensors.values() if len(t.shape) == 2 and "F" in t.code}
    return (types.pop() if len(types) == 1 else None) or "fp32"


@contextlib.contextmanager
def building() -> Iterator[None]:
    """The matrices of a model that is built inside are zeros that take no memory."""

    def hollow_out(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.dim() == 2 and parameter.numel() >= _SMALLEST:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    with register_module_parameter_registration_hook(hollow_out):
        yield


def gpt2(architecture: Architecture) -> GPT2:
    """With blank weights."""
    with torch.device("meta"):
        model = GPT2(architecture)
    zeros = {name: torch.zeros(()).expand(p.shape) for name, p in model.named_parameters()}
    model.load_state_dict(zeros, assign=True)
    return blank(model)


def blank(model: M) -> M:
    for parameter in model.parameters():
        deferred.defer(parameter, None)
    return model


def attach(model: GPT2 | Wrapper, tensors: Mapping[str, InFile]) -> bool:
    """Have each parameter come from its namesake. False if the files do not match one to one."""
    is_ours = isinstance(model, GPT2)
    net: Any = model if is_ours else model.net
    prefix = "transformer." if is_ours else f"{net.base_model_prefix}."
    state = net.state_dict(keep_vars=True)
    unread: dict[Tensor, deferred.Read] = {}
    for name, tensor in state.items():
        layer, _, role = name.rpartition(".")
        is_linear = role == "weight" and isinstance(net.get_submodule(layer), nn.Linear)
        transposed = is_ours and is_linear and layer != "lm_head"  # as transformers stores GPT-2
        spellings = (prefix + name, name, name.removeprefix(prefix))
        stored = next((tensors[spelling] for spelling in spellings if spelling in tensors), None)
        if stored is None:
            continue  # a tied weight is stored under one of its names
        shape = stored.shape[::-1] if transposed else stored.shape
        if shape != tensor.shape or (tensor.is_floating_point() and stored.code not in _TYPES):
            return False
        read = functools.partial(stored.read, transposed=transposed)
        if tensor in unread and not read(slice(8)).equal(unread[tensor](slice(8))):
            return False  # the config ties two weights that the file has apart
        unread[tensor] = read
    if not all(tensor in unread for tensor in state.values()):
        return False
    for tensor, fetch in unread.items():
        if isinstance(tensor, nn.Parameter):
            deferred.defer(tensor, fetch)
        else:
            tensor.data = fetch(slice(None)).to(tensor.dtype, copy=True)
    return True


@torch.no_grad()
def is_causal(model: Wrapper, tensors: Mapping[str, InFile]) -> bool:
    """Whether a token is blind to the next, judged from one layer and a few rows of the tables."""
    with building():
        first = model.blank(layers=1, positions=model.positions, dropout=None)
    if not attach(first, tensors):
        return False
    for table in (first.net.get_input_embeddings().weight, first.head):
        deferred.load(table, slice(8))
    deferred.load_all(first)
    one, other = first.logits(first(torch.tensor([[3, 4], [3, 5]])))[:, 0, :8]
    return torch.allclose(one, other, rtol=1e-5, atol=1e-5)


def drawn_later(build: Callable[[], GPT2]) -> GPT2:
    """A new model whose matrices are drawn when they are wanted, just as `build` draws them."""
    with building(), _RememberDraws():
        return build()


class _RememberDraws(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), how: Any = None) -> Any:
        is_draw = function in (nn.init.normal_, nn.init.kaiming_uniform_)
        if not is_draw or how["tensor"].is_contiguous():
            return function(*args, **how or {})
        parameter, state = how.pop("tensor"), torch.get_rng_state()
        shape = parameter.shape

        def draw(rows: slice) -> Tensor:
            generator = torch.Generator().set_state(state)
            whole: Tensor = function(torch.empty(shape), **how | {"generator": generator})
            return whole[rows]

        function(torch.empty(shape), **how)  # the later draws depend on this one
        deferred.defer(parameter, draw)
        return parameter

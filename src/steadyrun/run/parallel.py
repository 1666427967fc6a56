"""How the ranks share one model. The call of the loss is wrapped, so the model stays the user's."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.world import World

# A smaller block is not worth an exchange of its own, and stays with the rest of the model.
_SMALLEST_UNIT = 1 << 20


def distribute(model: nn.Module, config: Config, world: World) -> "Parallel":
    if world.size == 1:
        return Parallel(model.to(world.device), world)
    kind = {"ddp": Replicated, "fsdp": Sharded, "local": Local}[config.parallel]
    return kind(model, world)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that may be sharded. It shares the memory."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


class _Call(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)


class Parallel:
    """One process, and the base of the ways to use several."""

    lockstep = False  # every rank must make the same calls, even without gradients
    own_gradients = False  # each rank holds other gradients, so its norm is only a part
    own_weights = False  # the ranks' weights drift apart

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model, self.world = model, world

    def call(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)

    def train_call(self, function: Callable[[nn.Module], Any]) -> Any:
        return self.call(function)

    def accumulating(self) -> contextlib.AbstractContextManager[Any]:
        """Around each forward and backward pass but the last."""
        return contextlib.nullcontext()

    def gradient_scale(self, my_weight: float) -> float:
        """The factor on this rank's weighted losses. The ranks' gradients are then averaged."""
        return self.world.size

    def after_step(self, step: int, config: Config, last: bool) -> None:
        """Batch-norm statistics come from each rank's own examples; keep those of rank 0."""
        if self.world.size > 1:
            self._broadcast(self.model.buffers())

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """Inside, all ranks hold the same weights."""
        yield

    def whole(self) -> nn.Module:
        """The model, callable by one rank alone. Every rank must ask for it."""
        return self.model

    def _broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            moved = tensor.detach().to(self.world.device)
            dist.broadcast(moved, 0)
            if moved.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(moved)


class Replicated(Parallel):
    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model.to(world.device), world)
        self._broadcast(model.buffers())
        self._ddp: nn.parallel.DistributedDataParallel | None = None
        self._broadcast(model.parameters())

    def train_call(self, function: Callable[[nn.Module], Any]) -> Any:
        return self._wrapped()(function)

    def accumulating(self) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = self._wrapped().no_sync()
        return context

    def _wrapped(self) -> nn.parallel.DistributedDataParallel:
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first
        # step, which would change the order of its sums at every resume.
        self._ddp = self._ddp or nn.parallel.DistributedDataParallel(
            _Call(self.model), find_unused_parameters=True, broadcast_buffers=False, init_sync=False
        )
        return self._ddp


class Sharded(Parallel):
    lockstep = own_gradients = True

    def __init__(self, model: nn.Module, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(model, world)
        if any(getattr(module, "sparse", False) is True for module in model.modules()):
            raise BadInput("fsdp cannot shard sparse gradients. Use sparse=False, or ddp.")
        self._broadcast([*model.parameters(), *model.buffers()])
        hollow = {id(p): nn.Parameter(p.to("meta"), False) for p in model.parameters()}
        self._skeleton = copy.deepcopy(model, hollow)
        self._root = _Call(model)
        mesh = init_device_mesh(world.device.type, (world.size,))
        for unit in (*_units(model), self._root):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)

    def call(self, function: Callable[[nn.Module], Any]) -> Any:
        return self._root(function)

    def whole(self) -> nn.Module:
        from torch.distributed.tensor import DTensor

        filled: dict[int, Any] = {}
        for name, hollow in self._skeleton.named_parameters():
            sharded = self.model.get_parameter(name)
            assert isinstance(sharded, DTensor)
            full = sharded.full_tensor()
            filled[id(hollow)] = nn.Parameter(full, False) if self.world.is_chief else hollow
        filled |= {id(b): self.model.get_buffer(n) for n, b in self._skeleton.named_buffers()}
        return copy.deepcopy(self._skeleton, filled).eval()


class Local(Parallel):
    """Each rank steps alone, and the weights are averaged at fixed steps."""

    own_gradients = own_weights = True

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model.to(world.device), world)
        self._broadcast([*model.parameters(), *model.buffers()])

    def gradient_scale(self, my_weight: float) -> float:
        return 1 / my_weight if my_weight else 0.0

    def after_step(self, step: int, config: Config, last: bool) -> None:
        if last or step % config.sync_every == 0:
            self._average()

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        own = [tensor.clone() for tensor in self._drifting()]
        self._average()
        try:
            yield
        finally:
            torch._foreach_copy_(self._drifting(), own)

    def _drifting(self) -> list[torch.Tensor]:
        trained = (p for p in self.model.parameters() if p.requires_grad)
        return [t.detach() for t in (*trained, *self.model.buffers()) if t.is_floating_point()]

    def _average(self) -> None:
        tensors = self._drifting()
        for exchange in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            exchange.wait()
        torch._foreach_div_(tensors, self.world.size)


def _units(model: nn.Module) -> list[nn.Module]:
    """The blocks to gather one at a time: large members of lists that share no parameter."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    units = []
    for container in reversed(list(model.modules())):  # inner ones first
        if isinstance(container, nn.ModuleList | nn.Sequential):
            for block in container:
                parameters = list(block.parameters())
                large = sum(p.numel() for p in parameters) >= _SMALLEST_UNIT
                is_called = not isinstance(block, nn.ModuleList | nn.ModuleDict)
                if large and is_called and all(uses[id(p)] == 1 for p in parameters):
                    units.append(block)
    return units

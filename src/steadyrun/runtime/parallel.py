"""How the ranks share one model. The call of the loss is wrapped, so the model stays the user's."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadyrun.base import files
from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.runtime import deferred, out_of_memory, torch_private
from steadyrun.runtime.ordered_sum import OrderedSum
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.runtime.world import World

# A smaller block is not worth an exchange of its own, and stays with the rest of the model.
_SMALLEST_UNIT = 1 << 20
_BUCKET_BYTES = 1 << 25


def distribute(model: nn.Module, config: Config, world: World) -> "Parallel":
    with out_of_memory.during("weights", world.device):
        if world.size == 1 or config.parallel != "fsdp":
            deferred.load_all(model)
        if world.size == 1 and (config.parallel != "ordered" or world.device.type == "xla"):
            return Parallel(_moved(model, world.device), world)
        kinds = {"ddp": Replicated, "ordered": Ordered, "fsdp": Sharded, "local": Local}
        return kinds[config.parallel](model, world)


def saved_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the buffers are that belong to the state. The others are constants or caches."""
    return [
        (module, name)
        for module in model.modules()
        for name, _ in module.named_buffers(recurse=False)
        if torch_private.is_persistent(module, name)
    ]


def sparse_tables(model: nn.Module) -> list[torch.Tensor]:
    """The parameters whose gradients are sparse."""
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return [table.weight for table in tables if table.sparse]


def _moved(model: nn.Module, device: torch.device) -> nn.Module:
    """A move to XLA makes new parameters, and would untie the tied ones."""
    places = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    model.to(device)
    first: dict[int, nn.Parameter] = {}
    for module, name, before in places:
        now = dict(module.named_parameters(recurse=False, remove_duplicate=False))[name]
        if first.setdefault(id(before), now) is not now:
            setattr(module, name, first[id(before)])
    return model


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
        self._buffer_places = saved_buffers(model)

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

    def after_backward(self) -> None:
        """Exchange the gradients that the backward passes have not."""

    def after_step(self, step: int, config: Config, last: bool) -> None:
        """Batch-norm statistics come from each rank's own examples; keep those of rank 0."""
        if self.world.size > 1 and self._buffer_places:
            torch_private.broadcast_together(self._buffers(), _BUCKET_BYTES)

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """Inside, all ranks hold the same weights."""
        yield

    def whole(self) -> nn.Module:
        """The model, callable by one rank alone. Every rank must ask for it."""
        return self.model

    def release(self) -> None:
        """Leave the user an ordinary model, the same on every rank."""

    def _buffers(self) -> list[torch.Tensor]:
        return [getattr(module, name).detach() for module, name in self._buffer_places]

    def _copy_from_chief(self) -> None:
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if deferred.is_deferred(tensor):
                continue
            moved = tensor.detach().to(self.world.device).contiguous()
            dist.broadcast(moved, 0)
            if not self.world.is_chief and moved.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(moved)


class Replicated(Parallel):
    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model.to(world.device), world)
        self._copy_from_chief()
        # DDP fails on a sparse table that a step leaves unused, and NCCL cannot sum one at all.
        self._tables = dict.fromkeys(sparse_tables(model))
        self._dense = [p for p in model.parameters() if p not in self._tables]
        self._trained: list[bool] = []
        self._ddp: DistributedDataParallel | None = None

    def train_call(self, function: Callable[[nn.Module], Any]) -> Any:
        ddp = self._wrapped()
        return ddp(function) if ddp else self.call(function)

    def accumulating(self) -> contextlib.AbstractContextManager[Any]:
        ddp = self._wrapped()
        return ddp.no_sync() if ddp else contextlib.nullcontext()

    def after_backward(self) -> None:
        for table in (table for table in self._tables if table.requires_grad):
            if table.grad is None:
                rows = torch.empty(1, 0, dtype=torch.long, device=table.device)
                table.grad = torch.sparse_coo_tensor(
                    rows, table.detach()[:0], table.shape, check_invariants=False
                )
            total = table.grad.coalesce()
            dist.all_reduce(total, group=self.world.group)
            table.grad = total / self.world.size if len(total.values()) else None

    def _wrapped(self) -> DistributedDataParallel | None:
        """Made anew when a hook has frozen or thawed a layer, which DDP would not notice."""
        if (trained := [p.requires_grad for p in self._dense]) != self._trained:
            self._trained, self._ddp = trained, None  # the old one's hooks must go first
            self._ddp = self._wrap() if any(trained) else None
        return self._ddp

    def _wrap(self) -> DistributedDataParallel:
        call = _Call(self.model)
        # If DDP found no unused parameter, it would advise the user to stop it looking.
        call.unused = nn.Parameter(next(p for p in self._dense if p.requires_grad).new_zeros(1))
        named = call.named_parameters(remove_duplicate=False)
        ours = [name for name, parameter in named if parameter in self._tables]
        ours += [name for name, _ in call.named_buffers(remove_duplicate=False)]
        torch_private.hide_from_ddp(call, ours)
        return DistributedDataParallel(
            call,
            # This also stops DDP from regrouping its buckets after the first step, which would
            # change the order of its sums at every resume.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=False,
        )


class Ordered(Parallel):
    """Every rank holds everything, and the gradients are added in one order on any number."""

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model.to(world.device), world)
        if world.size > 1:
            self._copy_from_chief()
        self._parameters, self._tables = list(model.parameters()), set(sparse_tables(model))

    def new_sum(self) -> OrderedSum:
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        return OrderedSum(trained, self._tables, self.world)


class Sharded(Parallel):
    lockstep = own_gradients = True

    def __init__(self, model: nn.Module, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(model, world)
        if sparse_tables(model):
            raise BadInput("fsdp cannot shard sparse gradients. Use sparse=False, or ddp.")
        if scalar := next((name for name, p in model.named_parameters() if not p.dim()), None):
            raise BadInput(
                f"fsdp cannot shard the scalar {scalar}. Give it the shape (1,), or use ddp."
            )
        self._copy_from_chief()
        self._was_whole = not any(map(deferred.is_deferred, model.parameters()))
        hollow = {id(p): nn.Parameter(p.to("meta"), False) for p in model.parameters()}
        self._skeleton = copy.deepcopy(model, hollow)
        mesh = init_device_mesh(world.device.type, (world.size,))
        for unit in _units(model):
            unit.register_forward_hook(_without_view)
            self._load_own_rows(unit)
            fully_shard(unit, mesh=mesh)
        self._load_own_rows(model)
        # What is in no block stays gathered for the whole update: the loss may need it again
        # after a backward pass of its own, as adversarial training does.
        self._root: Any = fully_shard(_Call(model), mesh=mesh, reshard_after_forward=False)
        self._root.set_reshard_after_backward(False, recurse=False)

    def call(self, function: Callable[[nn.Module], Any]) -> Any:
        result = self._root(function)
        self._root.reshard()
        return result

    def train_call(self, function: Callable[[nn.Module], Any]) -> Any:
        return self._root(function)

    def after_backward(self) -> None:
        self._root.reshard()

    def whole(self) -> nn.Module:
        device = self.world.device if self.world.is_chief else torch.device("meta")
        return self._gathered(device).eval()

    def release(self) -> None:
        """Whole again, and on the CPU, if it had to fit there before it was sharded."""
        if self._was_whole:
            vars(self.model).update(vars(self._gathered(torch.device("cpu"))))

    def _load_own_rows(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            rows = -(-len(parameter) // self.world.size)
            deferred.load(parameter, slice(self.world.rank * rows, (self.world.rank + 1) * rows))

    def _gathered(self, device: torch.device) -> nn.Module:
        """A copy of the model as it was before sharding, with the present weights."""
        filled: dict[int, Any] = {}
        present = dict(self.model.named_parameters())
        for name, hollow in self._skeleton.named_parameters():
            sharded: Any = present[name]
            full = sharded.detach().full_tensor().to(device)
            filled[id(hollow)] = nn.Parameter(full, sharded.requires_grad)
        for name, buffer in self._skeleton.named_buffers():
            filled[id(buffer)] = self.model.get_buffer(name).to(device)
        return copy.deepcopy(self._skeleton, filled)


class Local(Parallel):
    """Each rank steps alone, and the weights are averaged at fixed steps."""

    own_gradients = own_weights = True

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model.to(world.device), world)
        self._copy_from_chief()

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
            torch_private.foreach_copy_(self._drifting(), own)

    def release(self) -> None:
        mine = [files.checksum(raw_bytes(tensor)) for tensor in self._drifting()]
        if any(theirs != mine for theirs in self.world.gather(mine)):  # it ended between averagings
            self._average()

    def _drifting(self) -> list[torch.Tensor]:
        return self._trained() + self._statistics()

    def _trained(self) -> list[torch.Tensor]:
        return [p.detach() for p in self.model.parameters() if p.requires_grad]

    def _statistics(self) -> list[torch.Tensor]:
        return [buffer for buffer in self._buffers() if buffer.is_floating_point()]

    def _average(self) -> None:
        # The mean of equal numbers may round to another, and a constant buffer must not wander.
        sums = self._trained() + [buffer.double() for buffer in self._statistics()]
        for exchange in [dist.all_reduce(total, async_op=True) for total in sums]:
            exchange.wait()
        for tensor, total in zip(self._drifting(), sums, strict=True):
            tensor.copy_(total.div_(self.world.size))


def _without_view(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A change in place to a view, such as a ReLU's, would drop the hook that gathers the block."""
    if isinstance(output, torch.Tensor) and output.requires_grad and torch_private.is_view(output):
        return output.clone()
    return output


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

"""Every private name of torch that steadyrun uses. Each has a test that fails if torch moves it."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)

# One call for a whole list of tensors.
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

LossModule = nn.modules.loss._Loss
DispatchMode = TorchDispatchMode  # sees every operator, in backward passes too


@contextlib.contextmanager
def deterministic(*, warn_only: bool) -> Iterator[None]:
    """The public switch would import the whole compiler, and fill every new tensor with NaN."""
    fill = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(fill)
        torch._C._set_deterministic_algorithms(False)


def has_loaded_compiler() -> bool:
    return "torch._inductor.config" in sys.modules


def deterministic_compiler() -> contextlib.AbstractContextManager[Any]:
    """The compiler's own switch, which keeps it from choosing among kernels by timing them."""
    from torch._inductor import config

    switches = {"deterministic": True} if hasattr(config, "deterministic") else {}  # since 2.10
    patch: contextlib.AbstractContextManager[Any] = config.patch(switches)
    return patch


def fake_tensors() -> contextlib.AbstractContextManager[Any]:
    """Inside, new tensors have a shape, a type and a device, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def abort_process_groups() -> None:
    """End them without waiting for the other ranks."""
    dist.distributed_c10d._abort_process_group()


def version(tensor: Tensor) -> int:
    """Grows with most changes in place, though not with those through `.data`."""
    return tensor._version


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded. It shares the memory."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values as they are stored. The public methods demand a coalesced tensor."""
    return tensor._indices(), tensor._values()


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def uncompiled(model: object) -> nn.Module | None:
    """The module inside a wrapper that `torch.compile` made."""
    inner = getattr(model, "_orig_mod", None)
    return inner if isinstance(inner, nn.Module) else None


def compiler_of(wrapper: Any) -> Any:
    """`torch.compile`, with the options that this wrapper was made with."""
    return wrapper.dynamo_ctx


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def stop_workers(iterator: Any) -> None:
    """End the processes behind a DataLoader's iterator, if it has any."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def broadcast_together(tensors: list[Tensor], bucket_bytes: int) -> None:
    """From rank 0, in as few exchanges as the buckets allow."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, bucket_bytes, 0)  # type: ignore[attr-defined, arg-type]


def hide_from_ddp(model: nn.Module, names: list[str]) -> None:
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def onednn_linear() -> Any:
    """oneDNN's matrix product, or None if this build lacks it."""
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def index_batches(iterator: Any) -> Iterator[Any] | None:
    """The indices still to come, if `iterator` is torch's own and reads them in this process."""
    plain = type(iterator) is torch.utils.data.dataloader._SingleProcessDataLoaderIter
    if not plain or isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return None
    indices: Iterator[Any] = iterator._sampler_iter
    return indices


def batch_size_of(thing: Any) -> int | None:
    """The size of the batches that `thing` gives, if it is a DataLoader's iterator and knows."""
    if not issubclass(type(thing), torch.utils.data.dataloader._BaseDataLoaderIter):
        return None
    return getattr(thing._index_sampler, "batch_size", None)


def has_workers(loader: Any) -> bool:
    """Whether a DataLoader with persistent workers has started them."""
    return loader._iterator is not None


def without_compiler(kind: type[_Optimizer]) -> type[_Optimizer]:
    """Decorates the class of an optimizer that is never compiled, nor differentiated through.

    torch wraps these methods for its compiler, which they then import. That takes nearly as long
    as importing torch did.
    """
    for name in ("add_param_group", "state_dict", "load_state_dict", "zero_grad", "step"):
        bare = inspect.unwrap(getattr(kind, name))
        setattr(kind, name, torch.no_grad()(bare) if name == "step" else bare)
    return kind

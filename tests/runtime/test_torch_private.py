"""If one of these fails, torch has moved or changed a private name."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from steadyrun.runtime import torch_private as private


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_foreach():
    mine = [torch.zeros(2)]
    private.foreach_copy_(mine, [torch.tensor([1.0, 2.0])])
    private.foreach_lerp_(mine, [torch.tensor([2.0, 2.0])], 0.5)
    private.foreach_mul_(mine, 2)
    assert mine[0].tolist() == [3, 4]
    assert private.foreach_norm(mine)[0] == 5


def test_loss_module():
    assert isinstance(nn.CrossEntropyLoss(), private.LossModule)
    assert not isinstance(nn.Linear(1, 1), private.LossModule)


def test_deterministic():
    with private.deterministic(warn_only=True):
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert not torch.utils.deterministic.fill_uninitialized_memory
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_is_view():
    assert private.is_view(torch.zeros(2)[:1])
    assert not private.is_view(torch.zeros(2))


def test_sparse_parts():
    twice = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(twice)] == [[[1, 1]], [2, 3]]


def test_is_persistent():
    module = nn.BatchNorm1d(1)
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    assert private.is_persistent(module, "running_mean")
    assert not private.is_persistent(module, "cache")


def test_uncompiled():
    model = nn.Linear(1, 1)
    assert private.uncompiled(torch.compile(model, backend="eager")) is model
    assert private.uncompiled(model) is None


def test_compiler_of():
    graphs = []
    model = torch.compile(nn.Linear(1, 1), backend=lambda graph, _: graphs.append(graph) or graph)
    assert private.compiler_of(model)(lambda x: x + 1)(torch.ones(1)) == 2
    assert len(graphs) == 1


def test_has_scheduler():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert not private.has_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.has_scheduler(optimizer)


def test_stop_workers():
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    private.stop_workers(batches)
    assert not batches._workers[0].is_alive()


def test_local(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sharded = distribute_tensor(torch.zeros(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert type(private.local(sharded)) is torch.Tensor
    private.local(sharded).add_(1)
    assert sharded.full_tensor().tolist() == [1, 1]


def test_broadcast_together(one_rank):
    tensors = [torch.ones(2), torch.arange(3)]
    private.broadcast_together(tensors, 1024)
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], [0, 1, 2]]


def test_hide_from_ddp(one_rank):
    model = nn.Linear(1, 1)
    private.hide_from_ddp(model, ["bias"])
    assert nn.parallel.DistributedDataParallel(model).parameters_to_ignore == {"bias"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_onednn_linear():
    inputs, weight = torch.rand(2, 3), torch.rand(4, 3)
    product = private.onednn_linear()(inputs, weight, None, "none", [], "")
    torch.testing.assert_close(product, inputs @ weight.T)


def test_deterministic_compiler():
    from torch._inductor import config

    assert private.has_loaded_compiler()
    if not hasattr(config, "deterministic"):
        pytest.skip("the compiler has this switch since torch 2.10")
    with private.deterministic_compiler():
        assert config.deterministic
    assert not config.deterministic


def test_abort_process_groups():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    private.abort_process_groups()
    assert not dist.is_initialized()


def test_version():
    before = private.version(tensor := torch.zeros(2))
    tensor.detach().add_(1)
    assert private.version(tensor) > before


def test_fake_tensors_and_dispatch_mode():
    seen = []

    class Watch(private.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), options=None):
            seen.append(operator)
            return operator(*args, **options or {})

    with private.fake_tensors():
        huge = torch.empty(1 << 50)
        with Watch():
            assert huge.neg().untyped_storage().nbytes() == 4 << 50
    assert seen == [torch.ops.aten.neg.default]


def test_index_batches():
    batches = iter(torch.utils.data.DataLoader(range(6), 2))
    assert next(private.index_batches(batches)) == [0, 1]
    assert next(batches).tolist() == [2, 3]
    assert private.index_batches(iter([1])) is None


def test_batch_size_of():
    loaders = [torch.utils.data.DataLoader(range(6), size) for size in (2, None)]
    assert [private.batch_size_of(iter(data)) for data in (*loaders, [1])] == [2, None, None]


def test_has_workers():
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert not private.has_workers(loader)
    batches = iter(loader)
    assert private.has_workers(loader)
    private.stop_workers(batches)


def test_without_compiler(monkeypatch):
    @private.without_compiler
    class Bare(torch.optim.AdamW):
        pass

    monkeypatch.setitem(sys.modules, "torch._dynamo", None)  # so that importing it fails
    weight = nn.Parameter(torch.ones(2))
    optimizer = Bare([weight], lr=0.5, weight_decay=0, fused=True)
    weight.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    assert (weight.tolist(), weight.grad) == (pytest.approx([0.5, 0.5]), None)
    with pytest.raises(ImportError):  # else torch no longer needs the help
        torch.optim.AdamW([weight]).step()

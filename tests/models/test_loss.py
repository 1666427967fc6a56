import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from steadyrun.models.kernels import loss as chunked
from tests.models.small_models import batch_of, gradients, small_gpt2


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_LOGITS", 7 * 50)
    monkeypatch.setattr(chunked, "_CPU_PART", 16)


def plain_loss(model, tokens, targets):
    return F.cross_entropy(model.logits(model(tokens)).flatten(0, 1).float(), targets.flatten())


def masked_batch(model):
    tokens, targets = batch_of(model, 3, 11)
    targets[0, :9] = chunked.IGNORED
    return tokens, targets


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("frozen", [(), ("wte", "lm_head"), ("h", "ln_f", "wpe")])
def test_loss_and_gradients_are_those_of_the_whole_logits(tied, frozen):
    model = small_gpt2(tied=tied)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.split(".")[0] not in frozen)
    ours, plain = model.loss(*masked_batch(model)), plain_loss(model, *masked_batch(model))
    assert_close(ours, plain)
    assert_close(gradients(model, 3 * ours), gradients(model, 3 * plain))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 4096)])
def test_under_autocast_the_gradients_are_near_the_exact_ones(dtype, scale):
    model = small_gpt2()
    exact = gradients(model, plain_loss(model, *masked_batch(model)))
    with torch.autocast("cpu", dtype):
        loss = model.loss(*masked_batch(model))
    assert loss.dtype == torch.float32
    for name, gradient in gradients(model, loss * scale).items():
        assert (gradient / scale - exact[name]).norm() < 10 * torch.finfo(dtype).eps * (
            exact[name].norm()
        ), name


def test_a_wholly_masked_batch_gives_zero_and_zero_gradients():
    model = small_gpt2()
    tokens, targets = batch_of(model, 2, 8)
    loss = model.loss(tokens, targets.fill_(chunked.IGNORED))
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(model, loss).values())


def test_a_second_backward_pass_gives_the_same_gradient():
    model = small_gpt2()
    loss = model.loss(*masked_batch(model))
    (first,) = torch.autograd.grad(2 * loss, model.head, retain_graph=True)
    (second,) = torch.autograd.grad(2 * loss, model.head)
    assert first.data_ptr() != second.data_ptr()
    assert torch.equal(first, second)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.shapes = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.append(operator.overloadpacket.__name__)
        self.shapes.add(getattr(result, "shape", None))
        return result


@pytest.mark.slow
def test_no_whole_logits_are_made_and_scoring_makes_no_gradient():
    hidden, head = torch.randn(33, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (33,))
    with Watch() as training:
        chunked.cross_entropy(hidden, head, targets).backward()
    with Watch() as scoring, torch.no_grad():
        chunked.cross_entropy(hidden, head, targets)
    assert max(shape.numel() for shape in training.shapes if shape) == head.numel()
    assert 3 * scoring.operators.count("mm") == training.operators.count("mm") > 0


@pytest.mark.slow
def test_a_step_reads_no_value_and_has_the_same_shapes_whatever_is_masked():
    model = small_gpt2()
    watches = []
    for batch in (batch_of(model, 3, 11), masked_batch(model)):
        with Watch() as watch:
            gradients(model, model.loss(*batch))
        watches.append(watch)
    assert watches[0].shapes == watches[1].shapes
    assert not {"_local_scalar_dense", "nonzero"} & set(watches[1].operators)


@pytest.mark.slow
def test_a_compiled_loss_gives_the_same_gradients():
    model = small_gpt2(layers=1)
    batch = batch_of(model, 1, 6)
    compiled = torch.compile(model.loss, backend="aot_eager")
    assert_close(gradients(model, compiled(*batch)), gradients(model, model.loss(*batch)))


class Call(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model.loss(*batch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_gradients_accumulate_under_distributed_wrappers(kind):
    from torch.distributed.fsdp import fully_shard

    model = small_gpt2()
    wanted = gradients(model, 2 * plain_loss(model, *masked_batch(model)))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        call, mesh = Call(model), dist.device_mesh.init_device_mesh("cpu", (1,))
        if kind == "ddp":
            call = torch.nn.parallel.DistributedDataParallel(call, find_unused_parameters=True)
        else:
            for unit in (*model.h, call):
                fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        for _ in range(2):
            call(masked_batch(model)).backward()
        found = {n: getattr(p.grad, "_local_tensor", p.grad) for n, p in model.named_parameters()}
    finally:
        dist.destroy_process_group()
    assert_close(found, wanted)

import copy

import pytest
import torch
from torch import nn

from steadyrun.errors import BadInput
from steadyrun.recipes import muon
from steadyrun.recipes.optimizers import build


def network():
    torch.manual_seed(0)
    layers = {"table": nn.Embedding(9, 8), "up": nn.Linear(8, 24), "bend": nn.Tanh()}
    layers |= {"down": nn.Linear(24, 8), "head": nn.Linear(8, 9)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def train(model, optimizers, steps):
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(torch.arange(9)), torch.arange(9).flip(0))
        loss.backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_a_batch_of_mixed_shapes_comes_out_nearly_orthogonal(scale):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in ((16, 64), (48, 16), (16, 32))]
    for matrix, result in zip(
        matrices, muon.orthogonalise([m * scale for m in matrices]), strict=True
    ):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        values = left.T @ result @ right.T
        assert torch.allclose(values, values.diag().diag(), atol=1e-3)
        assert 0.65 < values.diag().min() < values.diag().max() < 1.25


def test_gradients_of_low_rank_or_of_zero_stay_bounded():
    torch.manual_seed(0)
    thin, zero = muon.orthogonalise(
        [torch.randn(256, 1) @ torch.randn(1, 512), torch.zeros(256, 256)]
    )
    values = torch.linalg.svdvals(thin)
    assert 0.65 < values[0] < 1.25
    assert values[1] < 0.01
    assert not zero.any()


def test_only_hidden_matrices_go_to_muon_and_all_share_one_rate():
    model = network()
    model.down.weight.requires_grad_(False)
    optimizers = build(model, "muon", 0.02, 0.1)
    assert optimizers["muon"].param_groups[0]["params"] == [model.up.weight]
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    assert [(len(g["params"]), g["lr"], g["weight_decay"]) for g in groups] == [
        (1, 0.02, 0.1),
        (2, 0.02, 0.1),
        (3, 0.02, 0.0),
    ]


def test_it_learns_and_goes_on_exactly_from_its_state():
    model = network()
    optimizers = build(model, "muon", 0.03, 0.01)
    assert train(model, optimizers, 5) > 1
    twin = copy.deepcopy(model)
    restored = build(twin, "muon", 0.03, 0.01)
    for name, optimizer in restored.items():
        optimizer.load_state_dict(copy.deepcopy(optimizers[name].state_dict()))
    assert train(twin, restored, 40) == train(model, optimizers, 40) < 0.05


def test_a_convolution_is_a_matrix_and_a_vector_is_refused():
    layer = nn.Conv2d(3, 4, 3)
    before = layer.weight.detach().clone()
    layer(torch.randn(2, 3, 5, 5)).square().sum().backward()
    muon.Muon([layer.weight], lr=1.0).step()
    assert 0.12 < (layer.weight - before).square().mean().sqrt() < 0.25
    with pytest.raises(BadInput, match="only matrices"):
        muon.Muon([layer.bias], lr=1.0)

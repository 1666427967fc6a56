import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from steadyrun.models.kernels import dropout as module
from steadyrun.models.kernels.dropout import causal_attention, dropout


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(module, "_QUERIES", 4)
    torch.manual_seed(0)


def test_dropout_drops_its_rate_and_keeps_the_mean():
    ones = torch.ones(301, 333, requires_grad=True)
    dropped = dropout(ones, 0.1)
    dropped.sum().backward()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(ones.grad, dropped)


def test_masks_follow_the_seed_of_torch():
    first, second = dropout(torch.ones(99), 0.5), dropout(torch.ones(99), 0.5)
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(99), 0.5), first)
    assert not torch.equal(first, second)


def test_attention_weights_are_the_plain_ones_dropped_and_scaled():
    queries, keys = torch.randn(2, 8, 6, 11, 11)
    values = torch.eye(11).expand_as(keys)  # so that the output is the weights
    plain = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=0.3)
    weights = causal_attention(queries, keys, values, 0.25, 0.3)
    assert_close(weights, plain * (weights != 0) / 0.75)
    assert (weights != 0).sum() / (plain != 0).sum() == pytest.approx(0.75, abs=0.03)


def test_attention_gradients_match_finite_differences():
    def attend(*parts):
        torch.manual_seed(1)
        return causal_attention(*parts, 0.3, 0.7)

    parts = [torch.randn(1, 2, 6, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, parts)


def test_attention_keeps_the_type_that_autocast_gave_it():
    parts = torch.randn(3, 1, 2, 6, 4, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        mixed = causal_attention(*parts, 0.1, 0.5)
        mixed.sum().backward()
    assert mixed.dtype == parts.grad.dtype == torch.bfloat16

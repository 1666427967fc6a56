"""Adapters on our kernels, beside peft's own layers on transformers' own."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from steadyrun.models import frozen, lean, lora, memory
from steadyrun.models.kernels import adapters
from tests.models.test_packing import model_of

TOKENS = torch.randint(19, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(adapters, "_SMALLEST", 0)


def both(kind, monkeypatch, dropout=0.0, **changes):
    def adapted():
        torch.manual_seed(0)
        model = model_of(kind, **changes)
        lora.add(model, 4, dropout, alpha=5)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.1)
        return model.train()

    ours = adapted()
    monkeypatch.setattr(lean, "use_kernels", lambda *_: None)
    return ours, adapted()


def loss_and_gradients(model, context=contextlib.nullcontext):
    torch.manual_seed(1)
    with context():
        loss = model.loss(TOKENS, TOKENS.roll(-1))
    loss.backward()
    return {"loss": loss} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_loss_and_gradients_are_those_of_peft(kind, dropout, monkeypatch):
    ours, theirs = both(kind, monkeypatch, dropout)
    assert_close(loss_and_gradients(ours), loss_and_gradients(theirs))


def test_they_are_so_with_a_narrow_base_that_is_recomputed(monkeypatch):
    ours, theirs = both("llama", monkeypatch, hidden_act="gelu", mlp_bias=True)
    for model in (ours, theirs):
        frozen.narrow(model, "bf16")
    ours.recompute = True
    assert_close(loss_and_gradients(ours), loss_and_gradients(theirs))


def test_they_are_so_in_mixed_precision(monkeypatch):
    found = [
        loss_and_gradients(model, lambda: torch.autocast("cpu", torch.bfloat16))
        for model in both("qwen3", monkeypatch)
    ]
    ours, theirs = (
        torch.cat([value.flatten() for value in [*each.values()][1:]]) for each in found
    )
    assert ours.dtype == torch.float32
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_a_pass_takes_less_memory(monkeypatch):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 176, "num_hidden_layers": 6}
    ours, theirs = (memory.measure(m, TOKENS, "fp32") for m in both("llama", monkeypatch, **sizes))
    assert ours < 0.7 * theirs

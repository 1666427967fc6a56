import numpy as np
import pytest
import torch

from steadyrun.models import packing
from steadyrun.models.hub import import_transformers
from steadyrun.models.kernels.loss import token_losses
from steadyrun.models.packing import Growing, Tree
from steadyrun.models.wrapper import PACKABLE, Wrapper
from tests.models.saved_models import shake, tiny_gpt2

SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "head_dim", "num_experts"), 4),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 19),
    "shared_expert_intermediate_size": 16,
    "vocab_size": 20,
}


def model_of(kind, **changes):
    if kind == "gpt2":
        return tiny_gpt2()
    transformers = import_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return Wrapper(shake(transformers.AutoModelForCausalLM.from_config(config)), {})


def sequences():
    """Shared prefixes at several depths, a repeat, one that begins another, and a stranger."""
    rng = np.random.default_rng(0)
    stem = rng.integers(0, 19, 9)
    tails = [rng.integers(0, 3, length) for length in (1, 2, 2, 3, 5, 20)]
    return [*(np.append(stem, tail) for tail in tails), stem[:4], stem, stem, stem[::-1].copy()]


def gradients(model, hidden):
    model.zero_grad()
    model.logits(hidden).logsumexp(-1).square().mean().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("kind", ["gpt2", *sorted(PACKABLE)])
def test_a_tree_gives_the_states_and_gradients_of_its_sequences_alone(kind, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK", 8)
    model, ids = model_of(kind), sequences()
    alone = torch.cat([model(torch.from_numpy(each)[None])[0] for each in ids])
    expected = gradients(model, alone)
    tree, paths = Tree.of(ids)
    assert model.packing_limit >= 29
    assert len(tree.tokens) < len(alone) / 2
    assert {block.is_causal for block in tree.blocks} == {True, False}
    model.train().recompute = True
    packed = model.packed(tree.tokens, tree, torch.from_numpy(np.concatenate(paths)))
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(model, packed), expected, atol=1e-4, rtol=1e-3)
    again = model.eval()(torch.from_numpy(ids[0])[None])[0]
    torch.testing.assert_close(again, alone[: len(again)], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_a_growing_tree_goes_on_as_its_sequences_would(kind):
    model, ids = model_of(kind), sequences()
    tree, paths = Tree.of(ids)
    growing = Growing(tree, paths)
    model.packed(tree.tokens, growing, torch.tensor([0]))
    for chosen in ([0, 7, 8], [8, 0]):
        growing.grow(torch.tensor(chosen))
        states = model.packed(torch.tensor(chosen), growing, torch.arange(len(chosen)))
        for index, state in zip(chosen, states, strict=True):
            ids[index] = np.append(ids[index], index)
            alone = model(torch.from_numpy(ids[index])[None])[0, -1]
            torch.testing.assert_close(state, alone, atol=1e-4, rtol=1e-4)


def test_attention_grows_in_step_with_the_number_of_sequences():
    def scores(count):
        rng = np.random.default_rng(0)
        tree, _ = Tree.of(
            [np.append(np.arange(50), rng.integers(0, 999, 30)) for _ in range(count)]
        )
        return sum(block.queries * block.keys for block in tree.blocks)

    assert scores(400) < 11 * scores(40)


def test_a_model_is_not_packed_beyond_its_sliding_window_or_if_it_has_other_state():
    assert model_of("mistral", sliding_window=8).packing_limit == 8
    assert model_of("gemma2").packing_limit == 0


def test_the_losses_of_single_tokens_have_torchs_gradients():
    torch.manual_seed(0)
    inputs = torch.randn(7, 5, requires_grad=True), torch.randn(3000, 5, requires_grad=True)
    targets, weights = torch.tensor([0, 2999, 5, -100, 2048, 7, 7]), torch.randn(7)
    ours = token_losses(*inputs, targets)
    plain = torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="none")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(x @ weights, inputs) for x in (ours, plain)))

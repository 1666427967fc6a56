import copy
import pydoc_data.topics

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from steadyrun.models.generation import tiles
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import stream
from steadyrun.models.generation.tiles import Int8Linear, TiledLinear, tile
from steadyrun.recipes.lm import engine
from tests.models.saved_models import TOKENS, save_with_transformers
from tests.models.small_models import batch_of, small_gpt2

SHAPES = [(1, 1, 40), (3, 1, 40), (2, 40), (2, 30, 40), (0, 40)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("outputs", [5, 384, 401])
def test_tiles_give_the_plain_product(shape, outputs):
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(shape), torch.randn(outputs, 40), torch.randn(outputs)
    layer = TiledLinear(weight, bias)
    assert torch.equal(layer.weight, weight)
    assert_close(layer(inputs), F.linear(inputs, weight, bias))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_private_int8_operator_agrees_with_its_fallback(shape, monkeypatch):
    torch.manual_seed(0)
    inputs, weight = torch.randn(shape), torch.randn(401, 40)
    weight[:, 7] = 0
    layer = Int8Linear(weight, None)
    fast = layer(inputs)
    monkeypatch.setattr(Int8Linear, "_has_bags", lambda self: False)
    assert_close(fast, layer(inputs), atol=1e-4, rtol=0)
    assert_close(fast, F.linear(inputs, layer.weight), atol=1e-4, rtol=0)
    assert_close(layer.weight, weight, atol=(weight.max() - weight.min()) / 510, rtol=0)


def test_a_quantized_model_drops_its_large_matrices_and_stays_close():
    plain = small_gpt2(vocab_size=600, width=256, layers=1).requires_grad_(False)
    small = copy.deepcopy(plain)
    tile(small, int8=True)
    tokens, _ = batch_of(plain, 1, 8)
    exact, rough = (model.logits(model(tokens)) for model in (plain, small))
    assert 0 < (rough - exact).norm() < 0.02 * exact.norm()
    assert isinstance(small.h[0].mlp.c_fc, Int8Linear)
    assert "h.0.mlp.c_fc.weight" not in small.state_dict()


@pytest.mark.slow
def test_int8_costs_gpt2_under_a_hundredth_of_its_loss():
    losses = []
    for quantize in (None, "int8"):
        loaded = engine.load("openai-community/gpt2", Engine(device="cpu", quantize=quantize))
        model = loaded.model
        tokens = torch.tensor(loaded.tokenizer.encode(pydoc_data.topics.topics["types"])[:385])
        losses.append(F.cross_entropy(model.logits(model(tokens[None, :-1]))[0], tokens[1:]).item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma2", "phi", "opt", "mamba", "openai-gpt"])
def test_unusual_heads_and_caches_survive_tiling(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_SMALLEST", 0)
    theirs = save_with_transformers(tmp_path, kind)
    loaded = engine.load(str(tmp_path), Engine(device="cpu"))
    tokens, sampling = TOKENS[:1], Sampling(tokens=6, temperature=0, ignore_end=True)
    prompt = loaded.tokenizer.decode(tokens[0])
    for piece in stream(loaded.model, loaded.tokenizer, prompt, sampling):
        assert piece.token == theirs(tokens).logits[0, -1].argmax()
        tokens = F.pad(tokens, (0, 1), value=piece.token)


@pytest.mark.slow
def test_a_tiled_model_of_transformers_says_what_transformers_says():
    from transformers import AutoModelForCausalLM

    name, prompt = "HuggingFaceTB/SmolLM2-135M", "The three largest cities of France are"
    loaded = engine.load(name, Engine(device="cpu"))
    tokens = torch.tensor([loaded.tokenizer.encode(prompt)])
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    greedy = theirs.generate(tokens, do_sample=False, max_new_tokens=8)[0, -8:].tolist()
    sampling = Sampling(tokens=14, temperature=0, window=16)
    ours = [piece.token for piece in stream(loaded.model, loaded.tokenizer, prompt, sampling)]
    assert ours[:8] == greedy
    assert len(ours) == 14

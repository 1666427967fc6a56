import copy
import math

import pytest
import torch
from torch.testing import assert_close

from steadyrun.errors import BadInput
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import stream
from steadyrun.models.gpt2 import GPT2, Architecture, Unsupported
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import engine, loading
from tests.models.small_models import batch_of, gradients, small_gpt2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"inner": 24, "activation": "relu", "epsilon": 0.1},
        {"scale_by_width": False, "activation": "gelu"},
        {"scale_by_depth": True, "activation": "swish"},
        {"tied": False, "activation": "gelu_fast"},
    ],
)
def test_each_option_means_what_it_means_to_transformers(options):
    from transformers import GPT2Config, GPT2LMHeadModel

    ours = small_gpt2(**options).eval()
    theirs = GPT2LMHeadModel(GPT2Config(**ours.architecture.to_hf())).eval()
    assert theirs.load_state_dict(ours.hf_tensors(), strict=False).unexpected_keys == []
    back = GPT2.from_hf_tensors(Architecture.from_hf(theirs.config.to_dict()), theirs.state_dict())
    tokens, _ = batch_of(ours, 2, 16)
    assert back.architecture == ours.architecture
    assert torch.equal(back(tokens), ours(tokens))
    assert_close(ours.logits(ours(tokens)), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_pretrained_logits_and_greedy_text_are_those_of_transformers(name):
    from transformers import AutoModelForCausalLM

    theirs, plain = AutoModelForCausalLM.from_pretrained(name), loading.load(Target(name))
    prompt = "The lighthouse keeper climbed the stairs, and from the top he saw"
    tokens = torch.tensor([plain.tokenizer.encode(prompt)])
    greedy = theirs.generate(tokens, do_sample=False, max_new_tokens=16)
    for model in (plain.model, engine.load(name, Engine(device="cpu")).model):
        with torch.no_grad():
            assert_close(model.logits(model(greedy)), theirs(greedy).logits, atol=1e-3, rtol=0)
        pieces = stream(model, plain.tokenizer, prompt, Sampling(tokens=16, temperature=0))
        assert [piece.token for piece in pieces] == greedy[0, -16:].tolist()


@pytest.mark.parametrize(
    "config",
    [{"activation_function": "mish"}, {"add_cross_attention": True}, {"model_type": "llama"}],
)
def test_a_config_beyond_our_gpt2_is_left_to_transformers(config):
    with pytest.raises(Unsupported):
        Architecture.from_hf(config)


@pytest.mark.parametrize(
    ("config", "words"),
    [({"n_head": 5}, "multiple of"), ({"n_layer": "12"}, "layers"), ({"resid_pdrop": 1}, "below")],
)
def test_impossible_sizes_are_refused(config, words):
    with pytest.raises(BadInput, match=words):
        Architecture.from_hf(config)


def test_weights_that_do_not_fit_are_named():
    model = small_gpt2()
    with pytest.raises(BadInput, match=r"lack h\.2\."):
        GPT2.from_hf_tensors(small_gpt2(layers=3).architecture, model.hf_tensors())
    with pytest.raises(BadInput, match=r"wpe\.weight has shape \[16, 16\]"):
        GPT2.from_hf_tensors(small_gpt2(positions=8).architecture, model.hf_tensors())


def test_loading_draws_no_random_number_and_shares_no_memory():
    model = small_gpt2()
    state = torch.get_rng_state()
    loaded = GPT2.from_hf_tensors(model.architecture, model.hf_tensors())
    assert torch.equal(torch.get_rng_state(), state)
    assert loaded.head.data_ptr() != model.head.data_ptr()


def test_a_new_model_finds_all_tokens_about_equally_likely():
    model = GPT2(Architecture(vocab_size=50, positions=16, layers=2, heads=2, width=16))
    assert model.loss(*batch_of(model, 4, 16)).item() == pytest.approx(math.log(50), abs=0.1)


@torch.no_grad()
def test_a_cache_fed_in_any_pieces_gives_the_same_states():
    model = small_gpt2()
    tokens, _ = batch_of(model, 2, 16)
    cache = model.new_cache(2, 16)
    pieces = [model(piece, cache) for piece in tokens.split([5, 1, 1, 4, 5], dim=1)]
    assert_close(torch.cat(pieces, dim=1), model(tokens))
    with pytest.raises(BadInput, match="17 tokens do not fit in 16"):
        model(tokens[:, :1], cache)


def test_recomputing_gives_the_same_bits_with_dropout_on():
    model = small_gpt2(dropout=0.3)
    frugal = copy.deepcopy(model)
    frugal.recompute = True
    results = []
    for each in (model, frugal):
        torch.manual_seed(5)
        results.append(gradients(each, each.loss(*batch_of(model, 2, 16))))
    assert_close(*results, atol=0, rtol=0)


def test_dropout_acts_in_training_only():
    model = small_gpt2(dropout=0.3)
    tokens, _ = batch_of(model, 2, 16)
    assert not torch.equal(model(tokens), model(tokens))
    assert torch.equal(model.eval()(tokens), small_gpt2()(tokens))

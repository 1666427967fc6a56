import json

import pytest
import torch
from torch.nn import functional as F

from steadyrun.errors import BadInput
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.export import export
from steadyrun.recipes.lm.loading import load
from tests.models.saved_models import (
    TOKENS,
    assert_same_logits,
    load_with_transformers,
    logits,
    save_with_transformers,
    trainable,
    write_files,
)

pytestmark = pytest.mark.slow

PLAIN_HEADS = ("llama", "gpt_neox", "mamba", "openai-gpt")
OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({witness!r}).touch()
class Config(LlamaConfig):
    model_type = "homemade"
class Model(LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture(scope="module", params=[*PLAIN_HEADS, "gemma2", "phi", "opt"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_with_transformers(folder, request.param)


def test_logits_and_loss_are_the_models_own(saved):
    folder, reference = saved
    model = load(Target(str(folder))).model
    assert model.has_plain_head == (reference.config.model_type in PLAIN_HEADS)
    assert_same_logits(model, reference)
    targets = TOKENS.roll(-1, 1).masked_fill(TOKENS < 5, -100)
    expected = F.cross_entropy(logits(reference).flatten(0, 1), targets.flatten())
    torch.testing.assert_close(model.loss(TOKENS, targets), expected)
    assert model.loss(TOKENS, torch.full_like(TOKENS, -100)) == 0


@torch.no_grad()
def test_a_cache_gives_the_logits_of_one_pass(saved):
    model = load(Target(str(saved[0]))).model
    cache = model.new_cache(*TOKENS.shape)
    pieces = [model.logits(model(part, cache)) for part in TOKENS.split([9, 1, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), logits(model), atol=1e-4, rtol=1e-4)


def test_assets_rebuild_the_model_and_transformers_loads_its_export(saved, tmp_path):
    folder, reference = saved
    first = trainable(folder)
    again = trainable(folder, assets=first.assets)
    again.model.load_state_dict(first.model.state_dict())
    assert_same_logits(again.model, reference)
    assert (
        dict(again.model.named_parameters()).keys() == dict(first.model.named_parameters()).keys()
    )
    export(Target(str(folder)), tmp_path / "out")
    assert_same_logits(load_with_transformers(tmp_path / "out"), reference)


def test_layers_positions_and_dropout_can_change(saved):
    folder, reference = saved
    model = trainable(folder, layers=1, positions=64, dropout=0.5).model
    assert model.positions == 64
    assert sum(p.numel() for n, p in model.named_parameters() if ".1." in n) == 0
    assert logits(model, TOKENS.repeat(1, 5)).isfinite().all()
    assert_same_logits(trainable(folder, positions=16, dropout=0.5).model, reference)


def test_every_adapter_gets_a_gradient(saved):
    model = trainable(saved[0], lora=2).model
    model.loss(TOKENS, TOKENS).backward()
    learning = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert {"lora_" in name for name in learning} == {True}
    assert all(grad.any() for name, grad in learning.items() if "lora_B" in name)


@pytest.mark.parametrize("lora", [None, 2])
def test_recompute_gives_the_same_gradients_under_dropout(tmp_path, lora):
    save_with_transformers(tmp_path, "llama")
    model = trainable(tmp_path, dropout=0.3, lora=lora).model
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = []
    for seed, model.recompute in ((0, False), (0, True), (1, False)):
        torch.manual_seed(seed)
        parts = torch.autograd.grad(model.loss(TOKENS, TOKENS), learning)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    torch.testing.assert_close(gradients[0], gradients[1])
    assert not torch.allclose(gradients[0], gradients[2])


def test_an_encoder_is_refused(tmp_path):
    save_with_transformers(tmp_path, "bert")
    with pytest.raises(BadInput, match="reads ahead"):
        load(Target(str(tmp_path)))


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    folder, witness = tmp_path / "model", tmp_path / "ran"
    reference = save_with_transformers(folder, "llama")
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "homemade",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    code = OWN_CODE.format(witness=str(witness))
    write_files(folder, {"config.json": json.dumps(config).encode(), "own.py": code.encode()})
    with pytest.raises(BadInput, match="--trust-remote-code"):
        load(Target(str(folder)))
    assert not witness.exists()

    first = trainable(folder, trust_remote_code=True)
    assert witness.exists()
    again = trainable(folder, assets=first.assets, trust_remote_code=True).model
    again.load_state_dict(first.model.state_dict())
    assert_same_logits(again, reference)


def test_weights_of_another_size_than_the_config_are_refused(tmp_path):
    save_with_transformers(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 48}))
    with pytest.raises(BadInput, match=r"mlp\.down_proj\.weight does not fit its config"):
        load(Target(str(tmp_path)))

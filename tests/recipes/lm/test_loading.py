import json
import shutil

import pytest
import torch

from steadyrun.errors import BadInput
from steadyrun.models.gpt2 import GPT2
from steadyrun.models.pretrained import full_name
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.loading import load, load_tokenizer
from steadyrun.text.tokenizer import character_tokenizer
from tests.models.saved_models import (
    TOKENIZER,
    assert_same_logits,
    logits,
    save_gpt2,
    save_with_transformers,
    tiny_gpt2,
    trainable,
    write_files,
)

MODEL = tiny_gpt2()


@pytest.fixture
def folder(tmp_path):
    return save_gpt2(tmp_path / "model", MODEL)


def test_short_names_are_openais_models_unless_a_path_has_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["gpt2", "117M", "124M", "345M", "355m", "774M", "1558M"]
    sizes = ["", "", "", "-medium", "-medium", "-large", "-xl"]
    assert list(map(full_name, names)) == [f"openai-community/gpt2{size}" for size in sizes]
    (tmp_path / "124M").mkdir()
    assert full_name("124M") == str(tmp_path / "124M")


def test_a_folder_loads_in_eval_mode_with_its_tokenizer(folder):
    loaded = load(Target(str(folder)))
    assert not loaded.model.training
    assert_same_logits(loaded.model, MODEL)
    assert loaded.tokenizer.fingerprint == TOKENIZER.fingerprint
    (folder / "model.safetensors").unlink()
    assert load_tokenizer(str(folder)).fingerprint == TOKENIZER.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_shards_and_half_precision_load_on_our_own_class(tmp_path, dtype):
    reference = save_with_transformers(tmp_path, "gpt2", dtype, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = load(Target(str(tmp_path))).model
    assert isinstance(model, GPT2)
    assert_same_logits(model, reference)


@pytest.mark.slow
def test_gpt2_needs_no_transformers(folder, spawn):
    code = (
        "import sys; from steadyrun.recipes.lm.loading import Target, load; "
        f"load(Target({str(folder)!r})); assert 'transformers' not in sys.modules"
    )
    assert spawn("-c", code).finish() == ""


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b"{"}, r"Cannot read .*config\.json"),
        ({"config.json": b'{"n_embd": 8, "n_head": 2}'}, "belong together"),
        (
            {"model.safetensors": b"version https://git-lfs"},
            r"model\.safetensors is only a Git LFS",
        ),
        ({"tokenizer.json": b"[]"}, "no tokenizer that fits"),
        ({"model.safetensors": b"cut short"}, r"Cannot read .*model\.safetensors"),
        ({"config.json": b"[]"}, "Cannot read"),
        ({"config.json": b'{"n_layer": 10000000}'}, "at most 4,096"),
        ({"config.json": b'{"n_embd": 1099511627776}'}, "width must be"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
    ],
)
def test_a_damaged_folder_is_explained(folder, files, message):
    with pytest.raises(BadInput, match=message):
        load(Target(str(write_files(folder, files))))


def test_an_added_token_that_the_model_has_no_row_for_is_left_out(folder):
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["added_tokens"] += [spec["added_tokens"][0] | {"id": MODEL.vocab_size, "content": "[PAD]"}]
    write_files(folder, {"tokenizer.json": json.dumps(spec).encode()})
    assert load(Target(str(folder))).tokenizer.fingerprint == TOKENIZER.fingerprint


def test_only_a_run_has_weights_to_choose_from(folder):
    with pytest.raises(BadInput, match="not a run"):
        load(Target(str(folder), step=3))


def test_scratch_has_a_default_size_that_flags_change():
    usual = trainable("scratch", tokenizer=TOKENIZER).model.architecture
    assert (usual.layers, usual.heads, usual.width, usual.positions) == (4, 4, 128, 64)
    small = trainable("scratch", tokenizer=TOKENIZER, layers=1, width=8, dropout=0.2).model
    assert (len(small.h), small.head.shape) == (1, (TOKENIZER.vocab_size, 8))
    assert small.training
    assert small.architecture.dropout == 0.2


def test_fewer_positions_keep_the_logits_and_say_what_was_cut(folder, capsys):
    model = trainable(folder, positions=16).model
    assert model.positions == 16
    assert_same_logits(model, MODEL)
    assert "first 16 of its 32 positions" in capsys.readouterr().err


def test_more_positions_keep_the_logits_and_say_what_was_added(folder, capsys):
    model = trainable(folder, positions=80).model
    assert_same_logits(model, MODEL)
    assert logits(model, torch.zeros(1, 80, dtype=torch.long)).isfinite().all()
    assert "Added 48 positions" in capsys.readouterr().err


def test_fewer_layers_are_the_first_ones(folder, capsys):
    (block,) = trainable(folder, layers=1).model.h
    assert torch.equal(block.mlp.c_fc.weight, MODEL.h[0].mlp.c_fc.weight)
    assert "first 1 of the model's 2 layers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"layers": 3}, "cut but not added"),
        ({"width": 32}, "Leave out --width"),
        ({"heads": 4}, "Leave out --heads"),
        ({"tokenizer": character_tokenizer("abc", with_end=False)}, "Leave out --tokenizer"),
    ],
)
def test_what_a_pretrained_model_cannot_change_is_refused(folder, given, message):
    with pytest.raises(BadInput, match=message):
        trainable(folder, **given)


def test_assets_rebuild_the_model_when_its_source_is_gone(folder):
    first = trainable(folder, layers=1, positions=40, dropout=0.3)
    shutil.rmtree(folder)
    again = trainable(folder, layers=1, positions=40, dropout=0.3, assets=first.assets)
    assert again.model.architecture == first.model.architecture
    assert (again.identity, again.assets) == (first.identity, first.assets)
    again.model.load_state_dict(first.model.state_dict())
    assert_same_logits(again.model, first.model)


def test_the_identity_shows_only_real_changes(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    first = trainable("./model")
    json.dumps(first.identity)

    def changed(name, **given):
        identity = trainable(name, assets=first.assets, **given).identity
        return [key for key in identity if identity[key] != first.identity[key]]

    monkeypatch.chdir(folder)
    assert changed("./model") == changed(folder, layers=2, tokenizer=TOKENIZER) == []
    assert changed("gpt2") == ["model"]
    assert changed(folder, layers=1, lora=4) == ["layers", "lora"]


def test_embeddings_name_both_tables(folder):
    assert trainable(folder).freeze_names == {"embeddings": ("wte.weight", "wpe.weight")}

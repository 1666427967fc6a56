"""Runs, with and without LoRA, and what other programs make of their exports."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants

import steadyrun as sr
from steadyrun.models.hub import import_transformers
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.loading import load
from tests.models.saved_models import (
    TEXT,
    TOKENIZER,
    assert_same_logits,
    load_with_transformers,
    save_with_transformers,
    write_files,
)
from tests.recipes import killing
from tests.support import cli

pytestmark = pytest.mark.slow

COMMIT = "a" * 40
FLAGS = ("--context", 16, "--batch-size", 4, "--lr", 0.01, "--sample-every", "never")


@pytest.fixture
def text(tmp_path):
    return write_files(tmp_path, {"text.txt": TEXT.encode() * 100}) / "text.txt"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts a tiny model of a kind into a private hub cache, as someone/tiny. All is offline."""
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)

    def publish(kind, commit=COMMIT):
        model = tmp_path / "hub" / "models--someone--tiny"
        write_files(model / "refs", {"main": commit.encode()})
        save_with_transformers(model / "snapshots" / commit, kind)
        return model / "snapshots" / commit

    return publish


def train(text, run, *flags):
    cli("train", "lm", text, "--run", run, "--steps", 12, *FLAGS, *flags)
    return load(Target(str(run))).model


def load_with_peft(folder):
    import peft

    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def loss(target, text):
    return cli("eval", target, text, "--context", 16, "--json").json["loss"]


def test_transformers_loads_a_character_model_and_its_tokenizer(text, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    model = train(text, run, "--model", "scratch", "--tokenizer", "char", "--width", 16)
    cli("export", run, out)
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(out)
    ids = tokenizer(TEXT[-16:], return_tensors="pt").input_ids
    assert ids[0].tolist() == load(Target(str(run))).tokenizer.encode(TEXT[-16:])
    assert tokenizer.decode(ids[0]) == TEXT[-16:]
    assert_same_logits(load_with_transformers(out), model, ids)
    assert loss(out, text) == loss(run, text)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1

    assert "already holds" in cli("export", run, out, status=2).err
    assert "Leave out --adapter" in cli("export", run, tmp_path / "a", "--adapter", status=2).err
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_lora_on_a_hub_model_saves_only_the_adapter_and_exports_both_ways(
    hub, text, tmp_path, kind
):
    base, run = hub(kind), tmp_path / "run"
    model = train(text, run, "--model", "someone/tiny", "--lora", 2)
    assert loss(run, text) < loss(base, text) - 0.02
    assert {"lora_" in name for name in sr.load_weights(run).tensors} == {True}
    (followed,) = cli("eval", run, text, "--context", 16, "--follow", "--json").json
    assert followed["loss"] == loss(run, text)

    hub("gpt_neox", "b" * 40)  # the name moves on, and the run keeps to its revision
    cli("export", run, tmp_path / "merged")
    cli("export", run, tmp_path / "adapter", "--adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", COMMIT)
    assert_same_logits(load_with_transformers(tmp_path / "merged"), model)
    assert_same_logits(load_with_peft(tmp_path / "adapter"), model)
    assert_same_logits(load(Target(str(tmp_path / "adapter"))).model, model)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mamba"])
def test_lora_on_a_local_model_needs_nothing_outside_the_run_or_the_export(text, tmp_path, kind):
    base, run, out = tmp_path / "base", tmp_path / "run", tmp_path / "out"
    save_with_transformers(base, kind)
    train(text, run, "--model", base, "--lora", 2, "--layers", 1)
    shutil.rmtree(base)
    cli("resume", run, "--steps", 14)
    model = load(Target(str(run))).model
    cli("export", run, out, "--adapter")
    assert_same_logits(load_with_peft(out), model)
    assert_same_logits(load(Target(str(out.rename(tmp_path / "moved")))).model, model)


def test_an_adapter_that_peft_saved_loads_unless_its_base_is_another(tmp_path):
    import peft

    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(save_with_transformers(tmp_path / "base", "gpt2"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = load(Target(str(tmp_path / "adapter")))
    assert_same_logits(loaded.model, adapted)
    assert loaded.tokenizer.fingerprint == TOKENIZER.fingerprint
    save_with_transformers(tmp_path / "base", "llama")
    assert "does not fit" in cli("export", tmp_path / "adapter", tmp_path / "out", status=2).err


def test_a_run_can_be_the_model_of_another_whose_embeddings_stay_frozen(text, tmp_path):
    save_with_transformers(tmp_path / "base", "gpt_neox")
    first = train(text, tmp_path / "first", "--model", tmp_path / "base", "--lora", 2)
    second = train(text, tmp_path / "run", "--model", tmp_path / "first", "--freeze", "embeddings")
    pairs = zip(first.named_parameters(), second.parameters(), strict=True)
    assert len([name for (name, old), new in pairs if torch.equal(old, new)]) == 2
    assert torch.equal(first.head, second.head)


def test_lora_with_dropout_resumes_identically_after_a_kill(hub, text, tmp_path):
    hub("llama")
    flags = "--model", "someone/tiny", "--lora", 2, "--dropout", 0.1, "--steps", 24, *FLAGS
    killing.assert_survives_a_kill(tmp_path, ("train", "lm", text, *flags), ranks=1)

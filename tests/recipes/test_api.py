import json

import pytest
import torch
from safetensors.torch import load_file

import steadyrun as sr
from tests import toy
from tests.models.saved_models import load_with_transformers
from tests.support import assert_identical, cli
from tests.text.records.models import chat, save_rows

CHATS = [chat(f"{n} squared?", str(n * n)) for n in range(20)]
TINY = {"model": "scratch", "layers": 1, "heads": 2, "width": 8, "steps": 3, "sample_tokens": 2}


def test_rows_a_dataset_and_a_file_train_the_run_that_the_command_does(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    # It cannot hash the tables of some versions of Arrow.
    monkeypatch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda _: "chats")
    path = save_rows(tmp_path / "a.jsonl", CHATS)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    cli("train", "lm", path, "--run", tmp_path / "command", *flags)
    for name, data in {
        "rows": CHATS,
        "set": datasets.Dataset.from_list(CHATS),
        "file": [path],
    }.items():
        steps = []
        hooks = {"count": sr.every(1, lambda run, event, steps=steps: steps.append(event.step))}
        result = sr.train("lm", data, run=tmp_path / name, hooks=hooks, **TINY)
        assert (result.state, steps) == ("finished", [1, 2, 3])
        assert_identical(tmp_path / "command", tmp_path / name)


def test_a_classifier_is_trained_on_rows_and_exported_in_16_bits(tmp_path):
    data = [{"text": f"a {word} film", "label": word} for word in ("good", "bad") * 10]
    sr.train("classify", data, val=data[:4], run=tmp_path / "run", steps=2, width=8, hidden=8)
    out = sr.export(tmp_path / "run", tmp_path / "out", dtype="fp16")
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {
        torch.half
    }
    assert len(cli("predict", out, save_rows(tmp_path / "a.jsonl", data), "--json").json) == 20
    with pytest.raises(sr.BadInput, match="writes no text"):
        sr.load(out)


def test_an_export_is_in_fp32_unless_told(tmp_path):
    sr.train("lm", CHATS, run=(run := tmp_path / "run"), **TINY)
    whole = load_file(sr.export(run, tmp_path / "whole") / "model.safetensors")
    cli("export", run, half := tmp_path / "half", "--dtype=bf16")
    rounded = {name: tensor.bfloat16() for name, tensor in whole.items()}
    assert {tensor.dtype for tensor in whole.values()} == {torch.float32}
    torch.testing.assert_close(load_file(half / "model.safetensors"), rounded, atol=0, rtol=0)
    assert json.loads((half / "config.json").read_text())["dtype"] == "bfloat16"
    load_with_transformers(half)


def test_settings_come_from_a_file_and_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.toml").write_text("lr = 0.004\nsteps = 9")
    assert sr.train("lm", CHATS, run="~/run", config=tmp_path / "a.toml", **TINY).step == 3
    assert sr.read_settings(tmp_path / "run")["lr"] == 0.004
    assert sr.export("~/run", "~/out") == tmp_path / "out"
    texts = [sr.load(name).generate("2", tokens=3, seed=1) for name in ("~/run", "~/out")]
    assert texts[0] == texts[1]


def test_weights_too_large_for_fp16_are_refused(tmp_path):
    model = toy.model()
    model[0].bias.data[0] = 1e6
    toy.run(tmp_path / "run", model=model, steps=1).fit()
    with pytest.raises(sr.BadInput, match=r"0\.bias has values too large"):
        sr.export(tmp_path / "run", tmp_path / "out", dtype="fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        ({"train": CHATS}, {}, r"data\['train'\]"),
        (iter(CHATS), {}, "Expected a path"),
        ([CHATS[0], {"text": object()}], {}, r"data\[1\]"),
        (CHATS, {"loar": 8}, "lora"),
        (CHATS, {"learning_rate": 1}, "Here that is 'lr'"),
        (CHATS, {"config": sr.Config()}, "TOML file"),
        (CHATS, {"nproc": 2}, "torchrun"),
        (CHATS, {"hooks": {"sample": print}}, "another name"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, data, options, message):
    with pytest.raises(sr.BadInput, match=message):
        sr.train("lm", data, run=tmp_path / "run", **TINY, **options)
    assert not (tmp_path / "run").exists()

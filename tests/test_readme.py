"""The README's commands and code, and the notebook, run as printed but with tiny models."""

import io
import json
import re
import shlex
import shutil

import pytest
import torch
import torch.nn.functional as F

import steadyrun as sr
from tests import toy
from tests.support import ROOT, assert_identical, cli
from tests.text.records.models import chat, save_model, save_rows

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_rows(tmp_path / "chats.jsonl", [chat(f"{n} squared?", str(n * n)) for n in range(60)])
    save_model(tmp_path / "tiny")
    return str(tmp_path / "tiny")


def test_the_commands_for_text_and_for_chats(tmp_path, model, monkeypatch):
    (tmp_path / "book.txt").write_text("".join(f"It was day {n}.\n" for n in range(200)))
    monkeypatch.setattr("sys.stdin", io.StringIO("2 squared?\n"))
    for line in "".join(blocks("sh")).splitlines():
        _, *words = shlex.split(line.replace(SMOL, model))
        if words[0] == "train":
            words += ["--model", model, "--steps", 2, "--sample-tokens", 2]
        cli(*words)
    assert [sr.status(f"runs/{name}").state for name in ("book", "chat")] == ["finished"] * 2
    assert (tmp_path / "my-model/model.safetensors").exists()


def test_the_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, data = torch.nn.Linear(2, 1), [(torch.rand(2), torch.rand(1)) for _ in range(8)]
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
    names = {"F": F, "model": network, "optimizer": toy.adamw(network), "loader": loader}
    exec(blocks("python")[0], names)
    assert sr.status("runs/mine").step == 12


def test_the_run(tmp_path, spawn):
    spawn("-c", blocks("python")[1], cwd=tmp_path).finish()
    [run] = (tmp_path / "runs").iterdir()
    assert sr.status(run).state == "finished"
    assert sr.status(run).best["step"] > 0


def run_notebook(drive, model):
    names = {"DRIVE": str(drive), "MODEL": model}
    for cell in json.loads((ROOT / "examples/colab.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code" and not cell["metadata"].get("tags"):
            exec("".join(cell["source"]), names)


def test_the_notebook_survives_a_lost_runtime(tmp_path, model, monkeypatch, capsys):
    for name in ("straight", "lost"):
        (tmp_path / name).mkdir()
        shutil.copy("chats.jsonl", tmp_path / name)
    run_notebook(tmp_path / "straight", model)
    shutil.move("runs", "straight-runs")

    train, stop = sr.train, {"stop": toy.on_step(2, lambda run: run.send("stop"))}
    with monkeypatch.context() as patch:
        patch.setattr(sr, "train", lambda *args, **flags: train(*args, **flags, hooks=stop))
        run_notebook(tmp_path / "lost", model)
    shutil.rmtree("runs")
    capsys.readouterr()
    run_notebook(tmp_path / "lost", model)
    assert "from step 2" in capsys.readouterr().err
    assert_identical(tmp_path / "runs/chat", tmp_path / "straight-runs/chat")

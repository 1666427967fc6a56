"""The notebook for Colab runs as printed, with a tiny model and a plain folder for the Drive."""

import json
import shutil

import pytest

import steadyrun as sr
from tests import toy
from tests.manual.stand_ins import CHATS
from tests.support import ROOT, assert_identical
from tests.text.records.models import save_model, save_rows

pytestmark = pytest.mark.slow


def run_notebook(drive, model):
    names = {"DRIVE": str(drive), "MODEL": model}
    for cell in json.loads((ROOT / "examples/colab.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code" and not cell["metadata"].get("tags"):
            exec("".join(cell["source"]), names)


def test_the_notebook_survives_a_lost_runtime(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = str(save_model(tmp_path / "tiny"))
    for name in ("straight", "lost"):
        (tmp_path / name).mkdir()
        save_rows(tmp_path / name / "chats.jsonl", CHATS)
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

"""Runs that version 0.1.0 wrote, and that every later version must open and resume.

`format-1/script` was stopped at step 8, with a scheduled change still to come. It holds an average,
best weights, a skip, a live change, a hook's state and a table stored as patches. `format-1/lm` is
a run of `train lm`. The `make_` functions show how they came about; never write them again.
"""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import steadyrun as sr
from tests import toy
from tests.support import cli, rows

FOLDER = Path(__file__).with_name("format-1")
TEXT = "".join(f"line {n} of {n * n}\n" for n in range(100))
TINY = "--model scratch --layers 1 --heads 2 --width 8 --context 8 --sample-tokens 4 --steps 4"


class Counter:
    def __init__(self):
        self.steps = 0

    def __call__(self, run, event):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def script(folder, counter, stop_at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(512, 32), nn.Dropout(0.1), nn.Linear(32, 1))
    data = torch.arange(40), torch.arange(40.0)[:, None] / 32
    data[1][9] = torch.nan
    hooks = {"count": sr.every(1, counter), "stop": toy.on_step(stop_at, lambda r: r.send("stop"))}
    return sr.Run(
        folder,
        model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        tasks=sr.Task(data, toy.loss),
        evals={"val": (data[0][:8], data[1][:8])},
        hooks=hooks,
        config=sr.Config(steps=12, batch_size=5, ema=0.5, eval_every=4, save_every=4, log_every=1),
    )


def make_script(folder):
    script(folder, Counter(), stop_at=2).fit()
    sr.send(folder, "set", lr=0.02)
    sr.send(folder, "set", lr=0.005, at=10)
    script(folder, Counter(), stop_at=8).fit()


def make_lm(folder, text):
    cli("train", "lm", text, "--run", folder, *TINY.split())


@pytest.mark.parametrize(
    ("name", "state", "step"), [("script", "stopped", 8), ("lm", "finished", 4)]
)
def test_it_opens_whole(tmp_path, name, state, step):
    run = shutil.copytree(FOLDER / name, tmp_path / name)
    assert (sr.status(run).state, sr.status(run).step) == (state, step)
    assert cli("checkpoints", run, "--verify", "--json").json[-1]["step"] == step
    cli("report", run)
    cli("export", run, tmp_path / "export")


def test_a_scripts_run_resumes_to_where_it_would_have_gone(tmp_path):
    old, counter = shutil.copytree(FOLDER / "script", tmp_path / "old"), Counter()
    assert script(old, counter).fit().step == counter.steps == 12
    assert [row["lr"] for row in rows(old)[-4:]] == [0.02, 0.02, 0.005, 0.005]
    make_script(tmp_path / "new")
    script(tmp_path / "new", Counter()).fit()
    for which in ("best", "latest", "ema"):  # another machine rounds otherwise
        resumed, fresh = (sr.load_weights(run, which=which) for run in (old, tmp_path / "new"))
        torch.testing.assert_close(resumed.tensors, fresh.tensors, rtol=1e-4, atol=1e-5)


def test_a_recipes_run_resumes_and_generates(tmp_path):
    run = shutil.copytree(FOLDER / "lm", tmp_path / "lm")
    (text := tmp_path / "text.txt").write_text(TEXT)
    assert "from step 4" in cli("train", "lm", text, "--run", run, "--steps=6").err
    assert rows(run)[-1]["step"] == 6
    assert cli("generate", run, "--tokens=5", "--prompt=line", "--json").json[0]["tokens"] == 5

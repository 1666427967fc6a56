"""Runs that version 0.1.0 wrote, and that every later version must open and resume.

`format-1/script` was stopped at step 8, with a scheduled change still to come. It holds an average,
best weights, a skip, a live change, a hook's state and a table stored as patches. `format-1/lm` is
a run of `train lm`, and `recipe_runs.py` has the commands of the other recipes' runs.
`format-1/rollback` was stopped after a rollback. The `make_` functions show how they came about;
never write them again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import steadyrun as sr
from tests import toy
from tests.compatibility import recipe_runs
from tests.compatibility.recipe_runs import TEXT
from tests.support import cli, journal, lines, rows, saved_bytes
from tests.text.records.models import save_rows

FOLDER = Path(__file__).with_name("format-1")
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


def poisoned(folder, stop_at=None):
    """Steps 6 to 8 are not finite, which takes the run back to its anchor at step 4."""
    torch.manual_seed(0)
    x = torch.linspace(0, 1, 60)[:, None]
    y = 2 * x
    y[10:16] = torch.nan
    return sr.Run(
        folder,
        nn.Linear(1, 1),
        optimizer=toy.adamw,
        tasks=sr.Task((x, y), toy.loss, shuffle=False),
        hooks={"stop": toy.on_step(stop_at, lambda run: run.send("stop"))},
        config=sr.Config(steps=14, batch_size=2, anchor_every=4, max_skips=3, log_every=1),
    )


def make_rollback(folder):
    poisoned(folder, stop_at=10).fit()


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """The files that the recipes' runs were trained on, in the working folder."""
    recipe_runs.write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "state", "step"),
    [
        ("script", "stopped", 8),
        ("rollback", "stopped", 10),
        *((name, "finished", 4) for name in ("lm", *recipe_runs.COMMANDS)),
    ],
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


def test_a_run_that_rolled_back_resumes_past_the_same_data(tmp_path):
    old = shutil.copytree(FOLDER / "rollback", tmp_path / "old")
    for run in (old, tmp_path / "new"):
        poisoned(run).fit()
        assert [entry["to"] for entry in journal(run) if entry["kind"] == "rollback"] == [4]
    resumed, fresh = ([row["loss"] for row in rows(run)] for run in (old, tmp_path / "new"))
    assert resumed == pytest.approx(fresh, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] if n == "ranks" else [])
        for n in recipe_runs.COMMANDS
        if n != "chat"  # its reading was corrected
    ],
)
def test_each_recipes_run_goes_on_as_it_did_in_its_release(tmp_path, inputs, name):
    """`losses.json` has the losses of steps 5 and 6, when the release itself went on."""
    run = shutil.copytree(FOLDER / name, tmp_path / name)
    cli(*recipe_runs.command(name, run, steps=6))
    assert [entry["step"] for entry in journal(run) if entry["kind"] == "start"] == [0, 4]
    expected = json.loads((FOLDER / "losses.json").read_text())[name]
    assert [row["loss"] for row in rows(run)[-2:]] == pytest.approx(expected, rel=1e-3)


def test_a_run_on_chats_goes_on_with_its_reading_corrected(tmp_path, inputs):
    run = shutil.copytree(FOLDER / "chat", tmp_path / "chat")
    chats = lines(path := tmp_path / "chats.jsonl")
    save_rows(path, chats[:-1])
    assert "is not what this run" in cli(*recipe_runs.command("chat", run, 6), status=2).err

    # The release dropped this column, so it read the same tokens from this file.
    save_rows(path, [chat | {"system": "square"} for chat in chats])
    assert "has been corrected" in cli(*recipe_runs.command("chat", run, 6)).err
    assert "each record is now" in journal(run, "start")[-1]["identity"]["corrected reading"]
    assert "corrected" not in cli(*recipe_runs.command("chat", run, 7)).err
    assert [entry["step"] for entry in journal(run, "start")] == [0, 4, 6]
    assert [row["step"] for row in rows(run)] == list(range(8))
    save_rows(path, chats)
    assert "as now read" in cli(*recipe_runs.command("chat", run, 8), status=2).err


def test_a_run_on_chats_keeps_its_weights_and_its_held_out_records(tmp_path, inputs):
    run = shutil.copytree(FOLDER / "chat", tmp_path / "chat")
    before = saved_bytes(run)
    said = cli(*recipe_runs.command("chat", run, 4)).err
    assert "plain layout" in said
    assert "held out: 3 records" in said
    assert saved_bytes(run) == before
    cli("export", run, tmp_path / "out")
    assert "Assistant:" in (tmp_path / "out" / "chat_template.jinja").read_text()

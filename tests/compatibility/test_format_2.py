"""Runs of format 2, which every later version must open and resume.

`make` shows how they came about; never write them again. Each was stopped, and `losses.json` has
its curve as it was when the version that wrote it went on.
"""

import json
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import steadyrun as sr
from tests import toy
from tests.support import cli, journal, rows

FOLDER = Path(__file__).with_name("format-2")
SCRATCH = "--model scratch --layers 1 --heads 2 --width 8 --context 64"
COMMANDS = {
    "chat": f"chats.jsonl {SCRATCH}",
    "lora": "chats.jsonl --model chat --lora 2",
    "pairs": "pairs.jsonl --model chat --lora 2 --beta 0.5 --lr 0.05",
}
STEPS = {"script": 7, "mirror": 7, "loop": 5, **dict.fromkeys(COMMANDS, 4)}


def stop_at(step):
    return {"stop": toy.on_step(step, lambda run: run.send("stop"))}


def script(folder, **hooks):
    """Two tasks with an optimizer each, and intervals in epochs."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)})
    data = torch.arange(40.0).reshape(20, 2) / 40, torch.arange(20.0)[:, None] / 20

    def task(name):
        return sr.Task(data, lambda model, batch: toy.loss(model[name], batch), optimizers=[name])

    settings = {"eval_every": "0.5epoch", "save_every": "0.5epoch", "log_every": 1, "keep": 1}
    return sr.Run(
        folder,
        model,
        optimizer=lambda model: {name: toy.adamw(part) for name, part in model.items()},
        tasks={name: task(name) for name in model},
        evals={"val": sr.Eval(data, lambda model, batch: toy.loss(model["a"], batch))},
        hooks=hooks,
        about=sr.About(assets={"vocabulary.txt": b"a b c"}),
        config=sr.Config(steps=14, batch_size=5, ema=0.5, **settings),
    ).fit()


def loop(folder, **hooks):
    """Nested loops over a shuffling loader, with gradients that add up over two steps."""
    torch.manual_seed(0)
    model, generator = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2)), torch.Generator()
    optimizer = toy.adamw(model)
    loader = torch.utils.data.DataLoader(torch.arange(24.0).reshape(12, 2) / 24, 4, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "generator": generator.manual_seed(1)}
    run = sr.Loop(folder, state=state, hooks=hooks, log_every=1)
    v = run.variables(noise=0.1, worst=-float("inf"))
    for _ in run.over(range(3)):
        for batch in run.over(loader):
            noise = v.noise * torch.randn(batch.shape, generator=generator)
            loss = model(batch + noise).square().mean()
            loss.backward()
            if run.step % 2:
                optimizer.step()
                optimizer.zero_grad()
            v.worst = max(v.worst, loss.item())
            run.log(loss=loss + v.worst)


def write_records(folder):
    chats, pairs = [], []
    for n in range(40):
        question = [{"role": "user", "content": f"{n} squared?"}]
        right, wrong = ([{"role": "assistant", "content": str(n * m)}] for m in (n, n + 1))
        chats.append({"messages": question + right})
        pairs += [{"prompt": question, "chosen": right, "rejected": wrong}] if n else []
    for name, records in (("chats", chats), ("pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


def train(name, steps):
    shared = "--batch-size 2 --threads 1 --log-every 1 --schedule constant --sample-tokens 4"
    words = f"train lm {COMMANDS[name]} --run {name} --steps {steps} {shared} --keep 1"
    return cli(*words.split())


def make():
    """In the working folder. The mirror is a bucket's, whose generation is no empty folder."""
    bucket = fsspec.filesystem("memory")
    bucket.mkdirs("bucket")
    for name, hooks in (("script", {}), ("lost", {"mirror": sr.Mirror("memory://bucket/run")})):
        script(name, **hooks, **stop_at(2))
        sr.send(name, "set", lr=0.05, at=9)
        script(name, **hooks, **stop_at(7))
    bucket.get("bucket/run", "mirror", recursive=True)
    for step in (2, 5):
        with pytest.raises(sr.Interrupted):
            loop("loop", stop=toy.on_step(step, lambda run: signal.raise_signal(signal.SIGTERM)))
        if step == 2:
            sr.send("loop", "set", lr=0.05)
            sr.send("loop", "set", noise=0.5, at=7)
    write_records(Path())
    for name in COMMANDS:
        train(name, 4)


def go_on(name):
    """With a copy of the run in the working folder. Returns the run's folder."""
    if name == "mirror":
        script(name := "fetched", mirror=sr.Mirror("mirror"))
    elif name in COMMANDS:
        write_records(Path())
        train(name, 6)
    else:
        {"script": script, "loop": loop}[name](name)
    return name


def losses(run):
    return [row["loss"] for row in rows(run) if "loss" in row]


@pytest.fixture(params=STEPS)
def name(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FOLDER / request.param, request.param)
    return request.param


def test_it_opens_whole(name):
    assert sr.status(name).step == STEPS[name]
    assert cli("checkpoints", name, "--verify", "--json").json[-1]["step"] == STEPS[name]
    cli("report", name)
    cli("export", name, "export")


def test_it_goes_on_as_it_did_in_the_version_that_wrote_it(name):
    run = go_on(name)
    assert journal(run, "start")[-1]["step"] == STEPS[name]
    expected = json.loads((FOLDER / "losses.json").read_text())[name]
    assert losses(run) == pytest.approx(expected, rel=1e-3)  # another machine rounds otherwise
    if name == "mirror":
        assert rows("mirror") == rows(run)
        [generation] = Path("mirror/.mirror").iterdir()
        assert generation.name.startswith("00000003-")

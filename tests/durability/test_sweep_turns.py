"""The sweep of `test_sweep.py` for what else changes files: turns, forks, exports and the mirror.

Each action is recorded once. From every state that a kill or a power cut could have left, the same
action is then taken again, and must come to the same end.
"""

import os
import shutil

import pytest
import torch

import steadyrun as sr
from steadyrun.base import files
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Inbox
from steadyrun.store.folder import Folder
from tests import toy
from tests.durability import disk
from tests.durability.test_sweep import DATA, ENDS, blaming
from tests.support import cli, curve, journal, saved_bytes

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# Every state is tried when STEADYRUN_SWEEP is "all". Otherwise about this many, evenly spread.
STATES = 10**9 if os.environ.get("STEADYRUN_SWEEP") == "all" else 20
SETTINGS = {"steps": 4, "batch_size": 4, "save_every": 2, "keep": 1}


def fit(folder, **options):
    return toy.run(folder, **{"tasks": sr.Task(DATA, toy.loss), **SETTINGS, **options}).fit()


def ending(run):
    cli("checkpoints", run, "--verify")
    return saved_bytes(run), curve(run)


def sweep(tmp_path, prepare, act, again=None):
    """`act(root)` is recorded after `prepare(root)`. `again(root)` must always return the same."""
    (root := tmp_path / "disk").mkdir()
    recorder, images, watching = disk.Recorder(root), {}, []

    def observe(operation):
        for end in ("a crash", "a power cut") if watching else ():
            images.setdefault(recorder.image(*ENDS[end]), operation)

    with recorder.recording(observe):
        prepare(root)
        watching.append(True)
        act(root)
    expected, tried = (again or act)(root), list(images.items())[:: max(len(images) // STATES, 1)]
    for image, operation in tried:
        shutil.rmtree(root)
        disk.restore(image, root)
        with blaming(operation), disk.before(root, bool):
            assert (again or act)(root) == expected
            left = root.rglob(f"{files.TEMPORARY}*")
            assert {path.parent.name for path in left} <= {"inbox"}
    assert len(images) > 2
    print(f"{len(tried)} of {len(images)} states")
    return expected


def test_a_rollback(tmp_path):
    data = torch.utils.data.TensorDataset(torch.randn(40, 6), torch.zeros(40, 1))

    def loss(model, batch):
        is_bad = reached >= 2 and not journal(tmp_path / "disk/run", "rollback")
        return toy.loss(model, batch) * (torch.nan if is_bad else 1)

    def count(run, event):
        nonlocal reached
        if isinstance(event, sr.events.Start | sr.events.Step):
            reached = event.step

    def act(root):
        options = {"steps": 6, "save_every": "never", "max_skips": 2}
        save = toy.on_step(2, lambda run: run.send("save"))
        fit(root / "run", tasks=sr.Task(data, loss), hooks={"c": count, "s": save}, **options)
        assert len(journal(root / "run", "rollback")) == 1
        return ending(root / "run")

    reached = 0
    sweep(tmp_path, bool, act)


def test_a_rewind(tmp_path):
    def prepare(root):
        fit(root / "run", keep=2, hooks={"stop": toy.on_step(3, lambda run: run.send("stop"))})
        folder = Folder(root / "run")
        Inbox(folder).post(Command("set", values={"lr": 0.02}))

    def act(root):
        def rewind(run):
            if not journal(run.folder, "rewind"):
                run.send("rewind", 2)

        fit(root / "run", keep=3, steps=5, hooks={"rewind": toy.on_step(4, rewind)})
        assert len(journal(root / "run", "rewind")) == 1
        return ending(root / "run")

    _, rows = sweep(tmp_path, prepare, act)
    assert [row["lr"] for row in rows] == [0.01] * 5  # the rewind undid the change


def test_a_fork(tmp_path):
    def act(root):
        if not (root / "branch").exists():
            sr.fork(root / "run", root / "branch", step=0, lr=0.02)

    def again(root):
        act(root)
        fit(root / "branch")
        return ending(root / "branch")

    _, rows = sweep(tmp_path, lambda root: fit(root / "run"), act, again)
    assert [row["lr"] for row in rows] == [0.02] * 4


def test_an_export(tmp_path):
    def act(root):
        if not (root / "out").exists():
            cli("export", tmp_path / "run", root / "out")
        return disk.contents(root / "out")

    fit(tmp_path / "run")
    assert any(name.endswith(".safetensors") for name in sweep(tmp_path, bool, act))


def mirrored(root, folder="run"):
    hooks = {"mirror": sr.Mirror(root / "copy"), "wait": sr.every(1, wait)}
    fit(root / folder, hooks=hooks, evals={"val": DATA}, eval_every=3)


def wait(run, event):
    run._trainer.session.checkpointer.wait()


def both_sides(root):
    mirrored(root)
    assert ending(root / "copy") == ending(root / "run")
    return ending(root / "run")


def test_sending_to_a_mirror(tmp_path):
    sweep(tmp_path, bool, mirrored, both_sides)


def test_sending_to_a_mirror_from_a_machine_that_is_then_lost(tmp_path):
    def again(root):
        saved = [int(path.stem[5:]) for path in (root / "copy").glob("checkpoints/step-*.json")]
        shutil.rmtree(root / "run", ignore_errors=True)
        result = both_sides(root)
        assert journal(root / "run", "start")[-1]["step"] == max(saved, default=0)
        return result

    sweep(tmp_path, bool, mirrored, again)


def test_fetching_from_a_mirror(tmp_path):
    def again(root):
        result = both_sides(root)
        assert journal(root / "run", "start")[-1]["step"] == 4
        return result

    sweep(tmp_path, lambda root: mirrored(root, "lost"), mirrored, again)

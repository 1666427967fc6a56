"""A mirror that version 0.1.0 wrote, and that every later version must open and resume.

`make_mirror` shows how it came about; never write it again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.store.folder import FORMAT
from tests import toy
from tests.durability import disk
from tests.durability.test_sweep import ENDS, blaming
from tests.support import cli, curve, journal, rows, saved_bytes

FIXTURE = Path(__file__).with_name("format-1") / "mirror"
JOURNAL = "journal.jsonl"


def script(folder, mirror, stop_at=None):
    torch.manual_seed(0)
    data = torch.arange(40.0).reshape(20, 2) / 40, torch.arange(20.0)[:, None] / 20
    stop = toy.on_step(stop_at, lambda run: run.send("stop"))
    return sr.Run(
        folder,
        nn.Linear(2, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        tasks=sr.Task(data, toy.loss),
        evals={"val": data},
        hooks={"mirror": sr.Mirror(mirror), "stop": stop},
        about=sr.About(assets={"vocabulary.txt": b"a b c"}),
        config=sr.Config(steps=12, batch_size=5, eval_every=3, save_every=2, log_every=1),
    )


def make_mirror(folder):
    script(folder, FIXTURE, stop_at=2).fit()
    sr.send(folder, "set", lr=0.005, at=9)
    script(folder, FIXTURE, stop_at=6).fit()


def test_a_mirror_of_the_first_release_is_fetched_whole_and_carried_on(tmp_path):
    run, copy = tmp_path / "run", shutil.copytree(FIXTURE, tmp_path / "copy")
    assert script(run, copy).fit().step == 12
    assert [entry["step"] for entry in journal(run, "start")] == [0, 2, 6]
    assert rows(run)[:7] == rows(FIXTURE)
    assert [row["lr"] for row in rows(run)[9:11]] == [0.01, 0.005]
    assert rows(copy) == rows(run)
    assert (copy / "journal.jsonl").read_bytes() == (run / "journal.jsonl").read_bytes()
    cli("checkpoints", run, "--verify")
    cli("checkpoints", copy, "--verify")


def test_a_folder_and_a_mirror_of_the_first_release_go_on_together(tmp_path):
    run, copy = (shutil.copytree(FIXTURE, tmp_path / name) for name in ("run", "copy"))
    script(run, copy).fit()
    kept = [sorted(path.name for path in (side / "checkpoints").iterdir()) for side in (run, copy)]
    assert kept[0] == kept[1]
    assert "step-00000006.json" not in kept[1]
    for side in (run, copy):  # a checkpoint is never rewritten
        first = "checkpoints/step-00000000.json"
        assert (side / first).read_bytes() == (FIXTURE / first).read_bytes()


@pytest.mark.slow
def test_a_kill_at_any_point_of_the_change_of_format_loses_nothing(tmp_path):
    """On each side the marker changes before the journal, so that the release refuses it."""

    def observe(operation):
        images.setdefault(recorder.image(*ENDS["a crash"]), operation)

    def fit():
        script(root / "run", root / "copy").fit()
        return [(saved_bytes(side), curve(side)) for side in sides]

    root, images = tmp_path / "disk", {}
    sides = [shutil.copytree(FIXTURE, root / name) for name in ("run", "copy")]
    with (recorder := disk.Recorder(root)).recording(observe):
        expected = fit()
    assert len(images) > 20
    for number, image in enumerate(images):
        with blaming(images[image]):
            for name in ("run", "copy"):
                marker, written = (
                    dict(image)[f"./{name}/{file}"] for file in ("run.json", JOURNAL)
                )
                is_changed = written != (FIXTURE / JOURNAL).read_bytes()
                assert json.loads(marker)["format"] == FORMAT or not is_changed
            if number < 15 or number % 15 == 0:
                shutil.rmtree(root)
                disk.restore(image, root)
                with disk.before(root, bool):
                    assert fit() == expected

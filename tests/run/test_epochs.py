import pytest
import torch
from torch.utils.data import IterableDataset

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, cli, rows, wait_until


class Unsized(IterableDataset):
    def __init__(self, size):
        self.data = toy.Augmented(size)

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


def listener(heard):
    def hook(run, event):
        if isinstance(event, sr.events.Epoch):
            assert (run.step, run.epoch) == (event.step, event.epoch)
            heard.append((event.epoch, event.step))

    return hook


@pytest.mark.parametrize("kind", [toy.Augmented, Unsized])
@pytest.mark.parametrize(("size", "ends"), [(30, [3, 6, 9]), (23, [3, 5, 7])])
def test_every_interval_can_be_an_epoch(tmp_path, kind, size, ends):
    heard, called = [], []
    hooks = {
        "listen": listener(heard),
        "each": sr.every("1epoch", lambda run, event: called.append((event.step, event.task))),
        "second": sr.every("2epochs", lambda run, event: run.log({"second": 1})),
    }
    periods = dict.fromkeys(("eval_every", "log_every", "keep_every"), "1epoch")
    task = sr.Task(kind(size), toy.loss)
    toy.run(tmp_path, tasks=task, epochs=3, evals=toy.val(), hooks=hooks, keep=1, **periods).fit()
    assert heard == list(enumerate(ends, 1))
    assert called == [(step, "train") for step in ends]
    assert [row["step"] for row in rows(tmp_path) if "val/loss" in row and "loss" in row] == ends
    assert [row["step"] for row in rows(tmp_path) if "second" in row] == [ends[1]]
    listed = cli("checkpoints", tmp_path, "--json").json
    assert {row["step"] for row in listed} == {0, *ends}


def test_a_part_of_an_epoch_needs_data_with_a_length(tmp_path):
    options = {"epochs": 1, "log_every": "0.1epoch", "batch_size": 2}
    toy.run(tmp_path / "run", tasks=sr.Task(toy.Augmented(60), toy.loss), **options).fit()
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(3, 31, 3))
    with pytest.raises(sr.BadInput, match="has no length"):
        toy.run(tmp_path / "other", tasks=sr.Task(Unsized(60), toy.loss), **options).fit()
    with pytest.raises(sr.BadInput, match="1epoch"):
        sr.Config(log_every="0epoch")


@pytest.mark.parametrize("kind", [toy.Augmented, Unsized])
@pytest.mark.parametrize("save_every", [3, "1epoch"])
def test_a_scheduler_stepped_at_each_epoch_resumes(tmp_path, kind, save_every):
    def make(folder, **options):
        model = toy.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def hook(run, event):
            if isinstance(event, sr.events.Epoch):
                scheduler.step()

        options |= {"model": model, "optimizer": optimizer, "state": {"scheduler": scheduler}}
        task = sr.Task(kind(30), toy.loss)
        return toy.run(folder, tasks=task, hooks={"h": hook}, epochs=3, **options)

    make(tmp_path / "whole").fit()
    for kill in (4, 7):
        with pytest.raises(toy.Crash):
            make(tmp_path / "cut", save_every=save_every, crash_at=kill).fit()
    make(tmp_path / "cut", save_every=save_every).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert [row["lr"] for row in rows(tmp_path / "cut")] == [0.5] * 3 + [0.25] * 3 + [0.125] * 3


@pytest.mark.parametrize("by", ["send", "flag"])
def test_a_change_made_after_an_epochs_end_stays_behind_it_in_a_replay(tmp_path, by):
    def hook(run, event):
        if not isinstance(event, sr.events.Epoch):
            return
        run.send("set", lr=run.config.lr / 2)
        if event.epoch == 1 and run.folder.name == "run" and by == "flag":
            run.send("stop")
        elif event.epoch == 1 and run.folder.name == "run":
            with pytest.raises(sr.Error, match="still queued"):
                sr.send(run.folder, "set", lr=0.5, timeout=0)
            wait_until(lambda: run._trainer.session.watcher.arrived)

    def make(**options):
        task = sr.Task(Unsized(30), toy.loss)
        return toy.run(tmp_path / "run", tasks=task, hooks={"h": hook}, steps=5, **options)

    make().fit()
    options = {"lr": 0.5} if by == "flag" else {}
    make(**options).fit()
    assert [row["lr"] for row in rows(tmp_path / "run")] == [0.01] * 3 + [0.5] * 2
    assert make(**options).replay(tmp_path / "again").step == 5

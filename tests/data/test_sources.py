import collections
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.data import batches, order
from tests import toy
from tests.support import assert_identical, rows

DATA = toy.Augmented(23)


class Plain(torch_data.IterableDataset):
    def __iter__(self):
        indices = list(range(len(DATA)))
        random.shuffle(indices)
        return (DATA[index] for index in indices)


class Stateful(torch_data.IterableDataset):
    def __init__(self):
        self.next, self.reads = 0, 0

    def __iter__(self):
        while self.next < len(DATA):
            self.next, self.reads = self.next + 1, self.reads + 1
            yield DATA[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def by_name(model, batch):
    return toy.loss(model, (batch["x"], batch["y"]))


TASKS = {
    "tensors": lambda: sr.Task((DATA.x, DATA.y), toy.loss),
    "arrays": lambda: sr.Task((DATA.x.numpy(), DATA.y.numpy()), toy.loss),
    "one tensor": lambda: sr.Task(DATA.x, lambda model, x: model(x).square().mean()),
    "dict of tensors": lambda: sr.Task({"x": DATA.x, "y": DATA.y}, by_name),
    "list of dicts": lambda: sr.Task([{"x": x, "y": x[:1]} for x in DATA.x], by_name),
    "subset": lambda: sr.Task(torch_data.Subset(DATA, range(3, 20)), toy.loss),
    "loader": lambda: sr.Task(DataLoader(DATA, 4, shuffle=True), toy.loss),
    "weighted": lambda: sr.Task(
        DataLoader(DATA, 4, sampler=torch_data.WeightedRandomSampler(range(23), 23)), toy.loss
    ),
    "own batches": lambda: sr.Task(DataLoader(DATA, batch_sampler=[[0, 1], [5, 6, 7]]), toy.loss),
    "plain iterable": lambda: sr.Task(Plain(), toy.loss),
    "loader of an iterable": lambda: sr.Task(DataLoader(Plain(), 4), toy.loss),
    "stateful iterable": lambda: sr.Task(Stateful(), toy.loss),
    "generator": lambda: sr.Task((DATA[index % 23] for index in range(999)), toy.loss),
}


@pytest.mark.parametrize("kind", TASKS)
def test_each_kind_of_data_resumes_exactly(tmp_path, kind, capsys):
    toy.run(tmp_path / "whole", tasks=TASKS[kind](), steps=9).fit()
    with pytest.raises(toy.Crash):
        toy.run(tmp_path / "cut", tasks=TASKS[kind](), steps=9, save_every=4, crash_at=6).fit()
    toy.run(tmp_path / "cut", tasks=TASKS[kind](), steps=9).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    replayed = kind in ("own batches", "plain iterable", "loader of an iterable", "generator")
    assert ("Replaying" in capsys.readouterr().err) == replayed


def test_a_stateful_iterable_is_not_read_again(tmp_path):
    for steps in (5, 6):
        toy.run(tmp_path, tasks=sr.Task(data := Stateful(), toy.loss), steps=steps).fit()
    assert data.reads == 10


@pytest.mark.parametrize("data", [Plain, Stateful])
def test_epochs_of_data_without_a_length_end_where_it_does(tmp_path, data):
    for _ in range(2):
        task = sr.Task(data(), toy.loss)
        result = toy.run(tmp_path, tasks=task, epochs=2, evals={"val": data()}).fit()
        assert (result.step, result.state, rows(tmp_path)[-1]["examples"]) == (5, "finished", 46)
        assert "val/loss" in rows(tmp_path)[-1]


def test_a_loaders_batch_size_and_collate_are_used(tmp_path):
    def collate(examples):
        return dict(zip("xy", torch_data.default_collate(examples), strict=False))

    task = sr.Task(DataLoader(DATA, 6, collate_fn=collate), by_name)
    assert toy.run(tmp_path, tasks=task, epochs=1, batch_size=None).fit().step == 4


@pytest.mark.slow
def test_a_workers_exception_arrives_with_its_traceback_and_no_worker_stays(tmp_path):
    class Brittle(toy.Augmented):
        def __getitem__(self, index):
            if torch_data.get_worker_info() and index == 7:
                raise KeyError("row seven")
            return super().__getitem__(index)

    with pytest.raises(KeyError, match=r"(?s)in __getitem__.*row seven"):
        toy.run(tmp_path, tasks=sr.Task(Brittle(), toy.loss), steps=9, loader_workers=2).fit()
    assert multiprocessing.active_children() == []


def test_nested_batches_reach_the_device_and_keep_their_shape():
    pair = collections.namedtuple("pair", "x label")
    batch = {"a": [pair(torch.ones(2), "cat")], "b": (torch.ones(1), 3)}
    moved = batches.to_device(batch, torch.device("meta"))
    assert (moved["a"][0].x.device.type, moved["b"][0].device.type) == ("meta", "meta")
    assert (moved["a"][0].label, moved["b"][1], batch["b"][0].device.type) == ("cat", 3, "cpu")


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000, 4097])
def test_each_epoch_is_a_permutation(size):
    indices = order.by_blocks(order.shuffled(size, 0, "train"))
    for epoch in (0, 1, 10**9):
        assert sorted(indices(range(epoch * size, (epoch + 1) * size))) == list(range(size))


def test_every_example_is_as_likely_at_every_position():
    epochs = order.shuffled(10, 0, "train")(np.arange(100_000)).reshape(-1, 10)
    counts = np.array([np.bincount(column) for column in epochs.T])
    assert np.abs(counts - 1000).max() < 130  # about four standard deviations


def test_weighted_draws_follow_their_weights():
    drawn = order.weighted(np.array([1.0, 0.0, 3.0]), 0, "train")(np.arange(20_000))
    assert np.bincount(drawn) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)


def test_a_loaders_epoch_is_as_long_as_it_says(tmp_path):
    sampler = torch_data.WeightedRandomSampler(range(23), num_samples=50)
    loaders = (
        DataLoader(DATA, 11, shuffle=True, drop_last=True),
        DataLoader(DATA, 5, sampler=sampler),
    )
    for number, loader in enumerate(loaders):
        options = {"tasks": sr.Task(loader, toy.loss), "epochs": 2, "batch_size": None}
        result = toy.run(tmp_path / str(number), model=toy.model(batch_norm=True), **options).fit()
        assert result.step == 2 * len(loader)


def test_each_tasks_loader_keeps_its_batch_size(tmp_path):
    tasks = {str(size): sr.Task(DataLoader(DATA, size), toy.loss) for size in (8, 2)}
    toy.run(tmp_path, tasks=sr.shares.round_robin(tasks), steps=2, batch_size=None).fit()
    assert [rows(tmp_path)[-1][f"task/{size}/examples"] for size in (8, 2)] == [8, 2]

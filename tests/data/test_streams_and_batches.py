"""Data that is not just examples by index: streams, ready-made batches, and data that changes."""

import itertools
import multiprocessing

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Sampler, SequentialSampler, default_collate

import steadyrun as sr
from steadyrun.data.stamp import stamp
from tests import toy
from tests.run.test_scripts import as_first_release, killed_and_resumed
from tests.support import assert_identical, rows

DATA = toy.Augmented(24, noise=0)
BATCHES = list(zip(DATA.x.split(4), DATA.y.split(4), strict=True))
SETTINGS = {"noise": 0.0}


def noting(seen, part):
    def loss(model, batch):
        seen.append(part(batch))
        return toy.loss(model, batch)

    return loss


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kill", [9, 29])
def test_a_stream_of_datasets_resumes_with_every_example(tmp_path, monkeypatch, shuffled, kill):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    x, seen = toy.Augmented(200).x.tolist(), []

    def generate(shards):
        yield from ({"x": x[n], "n": n} for shard in shards for n in range(shard, 200, 4))

    def stream():
        data = datasets.IterableDataset.from_generator(
            generate, gen_kwargs={"shards": [0, 1, 2, 3]}
        )
        return (data.shuffle(seed=1, buffer_size=30) if shuffled else data).with_format("torch")

    def loss(model, batch):
        seen.extend(batch["n"].tolist())
        return model(batch["x"]).square().mean()

    options = {"epochs": 3, "save_every": 4}
    killed_and_resumed(tmp_path, lambda: {"tasks": sr.Task(stream(), loss)}, kill, **options)
    plain, data = [], stream()
    for epoch in range(3):
        data.set_epoch(epoch)
        plain += [int(example["n"]) for example in data]
    assert seen[:600] == plain
    assert rows(tmp_path / "cut")[-1]["examples"] == 600


class Rotating(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return ((index + self.epoch) % len(DATA) for index in range(len(DATA)))


class Shifting(toy.Augmented):
    def set_epoch(self, epoch):
        self.shift = epoch

    def __getitem__(self, index):
        return super().__getitem__((index + self.shift) % len(self))


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(DATA, 12, sampler=Rotating()),
        lambda: DataLoader(DATA, batch_sampler=BatchSampler(Rotating(), 12, False)),
        lambda: DataLoader(Shifting(24), 12),
    ],
)
def test_set_epoch_is_called_before_each_pass(tmp_path, data):
    seen = []
    loss = noting(seen, lambda batch: int(batch[2][0]))
    options = {"epochs": 3, "save_every": 3, "batch_size": None}
    killed_and_resumed(tmp_path, lambda: {"tasks": sr.Task(data(), loss)}, 4, **options)
    assert seen[:6] == [0, 12, 1, 13, 2, 14]


@pytest.mark.slow
def test_workers_see_what_a_hook_changes_in_the_dataset_at_once(tmp_path):
    def make():
        data = toy.Augmented()

        def curriculum(run, event):
            data.noise = 0.1 * (event.step // 4)

        return {"tasks": sr.Task(data, toy.loss), "hooks": {"curriculum": curriculum}}

    killed_and_resumed(tmp_path, make, kill=7, steps=10, save_every=6, loader_workers=1)
    toy.run(tmp_path / "alone", **make(), steps=10).fit()
    assert_identical(tmp_path / "whole", tmp_path / "alone")


def test_a_stamp_changes_with_whatever_a_dataset_reads(monkeypatch):
    closed = [1]

    class Data(toy.Augmented):
        level = 1

        def __getitem__(self, index):
            return SETTINGS["noise"] + closed[0]

    data = Data()
    data.array, data.shared = data.x.numpy().copy(), multiprocessing.Value("i", 0)
    data.layer = torch.nn.Dropout(0.1)
    changes = [
        lambda: monkeypatch.setitem(SETTINGS, "noise", 1.0),
        lambda: closed.insert(0, 2),
        lambda: setattr(Data, "level", 2),
        lambda: data.y.add_(1),
        lambda: data.array.fill(0),
        lambda: setattr(data.shared, "value", 1),
        lambda: setattr(data.layer, "p", 0.2),
    ]
    for change in changes:
        before = stamp(data)
        assert stamp(data) == before
        change()
        assert stamp(data) != before


class Wrapped:
    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        for x, y, _ in DataLoader(DATA, 4):
            yield x, y


class Made:
    def __iter__(self):
        return iter(BATCHES)


def swapped():
    return ((y.numpy(), x) for x, y in BATCHES * 2)


class Remembering:
    next = 0

    def __iter__(self):
        for batch in itertools.islice(Wrapped(), self.next, None):
            self.next += 1
            yield batch
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Trimming(DataLoader):
    def __iter__(self):
        return (batch[:2] for batch in super().__iter__())


READY_MADE = {
    "list": lambda: BATCHES,
    "iterable": Made,
    "list, said so": lambda: DataLoader(BATCHES, batch_size=None),
    "wrapper": Wrapped,
    "with state": Remembering,
    "generator": lambda: (batch[:2] for _ in range(2) for batch in DataLoader(DATA, 4)),
    "loader subclass": lambda: Trimming(DATA, 4),
    "said so": lambda: DataLoader(Made(), batch_size=None),
    "converted": lambda: DataLoader(
        swapped(), batch_size=None, collate_fn=lambda pair: (pair[1], torch.tensor(pair[0]))
    ),
}


@pytest.mark.parametrize("kind", READY_MADE)
@pytest.mark.parametrize("kill", [1, 9])
@pytest.mark.long
def test_ready_made_batches_reach_the_loss_as_they_are(tmp_path, kind, kill):
    seen = []

    def make():
        loss = noting(seen, lambda batch: [part.tolist() for part in batch])
        return {
            "tasks": sr.Task(READY_MADE[kind](), loss),
            "evals": {"val": sr.Eval(Wrapped(), toy.loss)},
        }

    killed_and_resumed(tmp_path, make, kill, epochs=2, save_every=4, batch_size=None)
    assert seen[:12] == [[part.tolist() for part in batch] for batch in BATCHES * 2]
    assert rows(tmp_path / "cut")[-1]["examples"] == 48


def test_a_set_of_ready_made_batches_scores_as_its_examples_do():
    model = toy.model()
    ragged = [(DATA.x[:20], DATA.y[:20]), (DATA.x[20:], DATA.y[20:])]
    sets = DATA, Wrapped(), ragged
    scores = [sr.evaluate(model, sr.Eval(data, toy.loss))["loss"] for data in sets]
    assert scores[1:] == pytest.approx(scores[:1] * 2)
    with pytest.raises(sr.BadInput, match="batch_size=None"):
        sr.evaluate(model, sr.Eval(ragged, toy.loss, batch_size=2))


def taken_apart():
    while True:
        for x, y in DataLoader(BATCHES, 2):
            yield from zip(x, y, strict=True)


@pytest.mark.parametrize(
    ("data", "size", "collate"),
    [
        (lambda: BATCHES, None, default_collate),
        (lambda: BATCHES, 4, None),
        (lambda: BATCHES, 4, default_collate),
        (Made, 3, None),
        (taken_apart, 5, None),
        (Wrapped, 3, None),
        (Wrapped, 4, default_collate),
    ],
)
def test_examples_with_the_shape_of_batches_are_stacked(tmp_path, capsys, data, size, collate):
    task = sr.Task(data(), noting(seen := [], lambda batch: batch[0].shape), collate=collate)
    toy.run(tmp_path, tasks=task, steps=1, batch_size=size).fit()
    assert seen == [(size or 32, 4, 6)]
    assert ("give DataLoader(data, batch_size=None)" in capsys.readouterr().err) != bool(collate)


@pytest.mark.parametrize(
    ("data", "size", "shape", "firsts"),
    [
        (Wrapped, 4, (4, 4, 6), [0, 16, 8]),
        (Made, None, (32, 4, 6), [0, 8, 16]),
        (lambda: Trimming(DATA, 12), None, (12, 6), [0, 12, 0]),
        (lambda: DataLoader(DATA, 12, sampler=Rotating()), 18, (12, 6), [0, 12, 0]),
    ],
)
def test_a_run_of_the_first_release_reads_on_as_it_did(
    tmp_path, monkeypatch, data, size, shape, firsts
):
    def fit(steps):
        task = sr.Task(data(), noting(seen, lambda batch: batch[0]))
        toy.run(tmp_path, tasks=task, steps=steps, batch_size=size).fit()

    seen = []
    with as_first_release(monkeypatch):
        fit(1)
    fit(2)
    fit(3)
    assert {x.shape for x in seen} == {shape}
    assert [x.flatten()[0] for x in seen] == list(DATA.x[firsts, 0])


@pytest.mark.parametrize(
    ("data", "micro"),
    [
        (
            lambda: DataLoader(DATA, batch_sampler=BatchSampler(SequentialSampler(DATA), 4, True)),
            None,
        ),
        (Wrapped, 4),
    ],
)
def test_ready_made_batches_accumulate_to_the_batch_size(tmp_path, data, micro):
    options = {"epochs": 2, "batch_size": 12, "save_every": 1}

    def make():
        return {"tasks": sr.Task(data(), toy.loss), "micro_batch_size": micro}

    killed_and_resumed(tmp_path, make, 3, **options)
    task = sr.Task(DATA, toy.loss, shuffle=False)
    toy.run(tmp_path / "examples", tasks=task, micro_batch_size=4, **options).fit()
    assert_identical(tmp_path / "whole", tmp_path / "examples")
    with pytest.raises(sr.BadInput, match="multiple of 4"):
        toy.run(tmp_path / "whole", **make(), **options | {"batch_size": 10}).fit()

import resource
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.session import checkpointer
from steadyrun.store import snapshot
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.reader import Reader
from tests import toy
from tests.durability import disk
from tests.support import assert_identical, cli, journal, saved_bytes, wait_until

pytestmark = pytest.mark.slow


def steps(run):
    return [manifest.step for manifest in CheckpointCatalog(Folder(run)).states()]


def tensors_at(run, step):
    reader = Reader(Folder(run), CheckpointCatalog(Folder(run)).state_at(step))
    reader.verify()
    return {name: bytes(raw_bytes(reader.read(name))) for name in reader.manifest.tensors}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    toy.run(folder := tmp_path_factory.mktemp("whole"), steps=12).fit()
    return folder


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"save_every": 2}, [0, 10, 11]),
        ({"save_every": 2, "keep": 1}, [0, 11]),
        ({"save_every": 2, "keep": 4}, [0, 6, 8, 10, 11]),
        ({"save_every": 2, "keep": 1, "keep_every": 3}, [0, 3, 6, 9, 11]),
        ({"save_every": "never"}, [0, 11]),
        ({"save_every": "never", "keep": 1, "anchor_every": 4}, [0, 8, 11]),
        ({"save_every": 1, "keep": 1, "anchor_every": 11}, [0, 11]),
    ],
)
@pytest.mark.parametrize("crash_at", [None, 8])
def test_rotation_keeps_the_first_the_last_the_kept_and_the_anchor(
    tmp_path, settings, kept, crash_at
):
    if crash_at:
        with pytest.raises(toy.Crash):
            toy.run(tmp_path, steps=11, crash_at=crash_at, **settings).fit()
    toy.run(tmp_path, steps=11, **settings).fit()
    assert steps(tmp_path) == kept
    needed = {name for row in cli("checkpoints", tmp_path, "--json").json for name in row["files"]}
    present = {name for name in disk.contents(tmp_path) if name.startswith("checkpoints/")}
    assert present == needed | {"checkpoints/index.json"}


def test_keeping_by_time_counts_the_training_of_all_starts(tmp_path):
    def twenty_five_minutes(run, event):
        run._trainer.state.progress.seconds += 1500

    options = {"steps": 10, "keep": 1, "keep_every": "1h", "save_every": 1}
    hooks = {"clock": sr.every(1, twenty_five_minutes)}
    with pytest.raises(toy.Crash):
        toy.run(tmp_path, hooks=hooks, crash_at=6, **options).fit()
    toy.run(tmp_path, hooks=hooks, **options).fit()
    assert steps(tmp_path) == [0, 3, 6, 9, 10]


def test_saving_by_time_changes_no_bit(tmp_path, whole):
    hooks = {"settle": sr.every(1, lambda run, event: run._trainer.session.writer.wait())}
    toy.run(tmp_path, steps=12, save_every="1ms", keep=20, hooks=hooks, delay=0.002).fit()
    assert len(steps(tmp_path)) > 6
    assert_identical(tmp_path, whole)


def test_checkpoints_that_will_not_fit_are_warned_of_with_a_fair_estimate(
    tmp_path, monkeypatch, capsys
):
    def fit(name, free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
        model = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 1))
        toy.run(tmp_path / name, model=model, steps=8, save_every=1, keep=6).fit()
        return "checkpoints will need about" in capsys.readouterr().err

    assert not fit("roomy", 10**12)
    used = sum(map(len, disk.contents(tmp_path / "roomy/checkpoints").values()))
    assert fit("tight", used)
    assert not fit("enough", 1.5 * used)


def test_with_keep_1_a_save_that_fails_leaves_the_best_and_the_last(tmp_path):
    def score(model, batch):
        return torch.tensor(abs(run.step - 10.0))

    def when(operation):
        if failing := operation.path == "checkpoints/step-00000060.json" and operation.number < 2:
            seen.append(
                (sr.load_weights(tmp_path).step, sr.load_weights(tmp_path, which="latest").step)
            )
        return failing

    seen, evals = [], {"val": sr.Eval(toy.Augmented(4), score)}
    run = toy.run(tmp_path, steps=60, keep=1, save_every=10, eval_every=10, evals=evals)
    with disk.failing(tmp_path, when):
        run.fit()
    assert seen == [(10, 50)] * 2
    assert (sr.load_weights(tmp_path).step, steps(tmp_path)) == (10, [0, 60])


def test_training_goes_on_through_an_outage_and_every_row_reaches_the_disk(tmp_path, whole, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    down = threading.Event()
    hooks = {
        "down": toy.on_step(2, lambda run: down.set()),
        "up": toy.on_step(9, lambda run: down.clear()),
    }
    with disk.failing(tmp_path, lambda operation: down.is_set() and operation.name in disk.WRITES):
        toy.run(tmp_path, steps=12, save_every=3, hooks=hooks).fit()
    said = capsys.readouterr().err
    assert "Keeping the rows in memory" in said and "Cannot save step 3" in said
    assert "The disk is back" in said
    assert_identical(tmp_path, whole)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("loss")] == list(range(1, 13))


def filling_the_disk(folder):
    """From the last step on the kernel refuses to let any file grow, until `go` appears."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def free():
        wait_until(lambda: run._trainer.session.writer.failure)
        (folder.parent / "held").touch()
        wait_until((folder.parent / "go").exists)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def fill(run):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        threading.Thread(target=free).start()

    run = toy.run(folder, steps=12, hooks={"fill": toy.on_step(12, fill)})
    run.fit()


def test_a_disk_that_is_full_at_the_last_save_is_waited_for(tmp_path, child, whole):
    process = child(filling_the_disk, run := tmp_path / "run")
    process.until((tmp_path / "held").exists)
    process.send(signal.SIGTERM)  # which does not make it leave unsaved either
    assert (process.alive, steps(run), journal(run, "end")) == (True, [0], [])
    (tmp_path / "go").touch()
    process.finish(0)
    assert_identical(run, whole)


def dying_in_a_save(folder, number):
    def watch(operation):
        if operation.path.startswith("checkpoints/") and steps(folder):
            seen.append(operation)
        if sum(op.name in ("fsync", "replace") for op in seen) > number:
            signal.raise_signal(signal.SIGKILL)

    seen = []
    with disk.before(folder, watch):
        toy.run(folder, steps=12, save_every=1, keep=1).fit()


def test_ten_kills_during_saves_leave_disk_use_bounded(tmp_path, child, whole):
    run, counts = tmp_path / "run", []
    for number in range(2, 12):
        child(dying_in_a_save, run, number).finish(-signal.SIGKILL)
        counts.append(len(disk.contents(run / "checkpoints")))
    assert max(counts) <= 2 + 3 + 3 + 2  # step 0, the last, the one being written, and the index
    toy.run(run, steps=12, keep=1).fit()
    assert not journal(run, "damage")
    assert_identical(run, whole)


def hold_up(folder, step, gate):
    """Keep the writer from writing any file of `step` until `gate` is set."""
    first = ("create", "checkpoints/.partial-*")
    armed = threading.Event()
    hook = toy.on_step(step, lambda run: (run._trainer.session.writer.wait(), armed.set()))
    return hook, disk.before(
        folder, lambda op: op[:2] == first and armed.is_set() and gate.wait(60)
    )


def test_a_slow_save_makes_the_next_periodic_ones_be_skipped(tmp_path, whole, monkeypatch, capsys):
    def release(run):
        gate.set()
        run._trainer.session.writer.wait()

    monkeypatch.setattr(checkpointer, "_GRACE_SECONDS", 0)
    arm, holding = hold_up(tmp_path, 2, gate := threading.Event())
    hooks = {"arm": arm, "release": toy.on_step(9, release)}
    with holding:
        toy.run(tmp_path, steps=12, save_every=2, keep=20, hooks=hooks).fit()
    assert steps(tmp_path) == [0, 2, 10, 12]
    assert capsys.readouterr().err.count("periodic saves are skipped") == 1
    assert_identical(tmp_path, whole)


class Restless(nn.Module):
    """Changes its parameters and buffers in the forward pass, in every way that we know of."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(37, 4096, max_norm=1.0)
        self.norm, self.out = nn.BatchNorm1d(4096), nn.Linear(4096, 32)
        self.follower = nn.Parameter(torch.zeros(32, 4096), requires_grad=False)

    def forward(self, indices):
        self.out.weight.data.mul_(0.99)
        self.follower.data.lerp_(self.out.weight.data, 0.5)
        return self.out(self.norm(self.table(indices)))


def test_a_save_that_is_held_up_holds_what_a_blocking_one_does(tmp_path, monkeypatch):
    """The deferred copy is made only after the next pass, and the files five steps later."""
    passed, deferred = threading.Event(), []

    def loss(model, batch):
        result = (model(batch[2]) - batch[1]).square().mean()
        passed.set()
        return result

    def fit(name, steps, **options):
        def optimizer(model):  # a rate that is a tensor is changed in place, before the pass
            return torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01))

        options |= {"tasks": sr.Task(toy.Augmented(), loss), "ema": 0.9, "warmup": 8, "keep": 9}
        toy.run(
            tmp_path / name, model=Restless(), optimizer=optimizer, steps=steps, **options
        ).fit()

    def late_copy(buffer, live, real=snapshot._copy_on_one_thread):
        deferred.append(passed.wait(60))
        real(buffer, live)

    def save(run):
        passed.clear()
        run.send("save")

    fit("blocking", 3)
    monkeypatch.setattr(snapshot, "_copy_on_one_thread", late_copy)
    arm, holding = hold_up(tmp_path / "held", 3, gate := threading.Event())
    hooks = {"arm": arm, "save": toy.on_step(3, save), "go": toy.on_step(8, lambda run: gate.set())}
    with holding:
        fit("held", 9, hooks=hooks)
    assert deferred and all(deferred)
    held, (_, blocking) = tensors_at(tmp_path / "held", 3), saved_bytes(tmp_path / "blocking")
    assert [name for name in blocking if held[name] != blocking[name]] == []

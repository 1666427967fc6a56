import errno
import math
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import steadyrun as sr
from benchmarks import guard as benchmark
from steadyrun.base import files
from steadyrun.step.guard import Guard
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from tests import toy
from tests.support import assert_identical, cli, journal, rows, saved_bytes

pytestmark = pytest.mark.long


def poisoned(bad_steps, factor=math.nan, **options):
    """Options for a run whose batches of the given steps, as first drawn, spoil the loss."""

    def loss(model, batch):
        spoiled = batch[2][0].item() // 10 + 1 in bad_steps
        return toy.loss(model, batch) * (factor if spoiled else 1)

    task = sr.Task(toy.Augmented(3000), loss, shuffle=False)
    return {"tasks": task, "model": toy.model(batch_norm=True), "ema": 0.9, **options}


def skipped(run):
    return [row["step"] for row in rows(run) if row.get("skipped")]


def test_one_nan_leaves_no_trace_in_weights_optimizer_average_or_buffers(tmp_path):
    toy.run(tmp_path, **poisoned({5}), steps=4).fit()
    before = saved_bytes(tmp_path)[1]
    toy.run(tmp_path, **poisoned({5}), steps=5).fit()
    assert saved_bytes(tmp_path) == (5, before)
    assert (rows(tmp_path)[-1]["loss"], rows(tmp_path)[-1]["skipped"]) == (None, True)
    assert [(entry["step"], entry["cause"]) for entry in journal(tmp_path, "skip")] == [
        (5, "non-finite")
    ]


def test_a_finite_loss_with_a_nan_gradient_is_skipped(tmp_path):
    task = sr.Task(toy.Augmented(), lambda model, batch: (0 * toy.loss(model, batch)).sqrt())
    toy.run(tmp_path, tasks=task, steps=2).fit()
    assert skipped(tmp_path) == [1, 2]


def test_a_spike_is_skipped_just_the_same_after_a_kill(tmp_path):
    toy.run(tmp_path / "whole", **poisoned({30}, 1e6), steps=40).fit()
    for step in (29, 31):
        with pytest.raises(toy.Crash):
            options = poisoned({30}, 1e6, steps=40, save_every=4, crash_at=step)
            toy.run(tmp_path / "cut", **options).fit()
    toy.run(tmp_path / "cut", **poisoned({30}, 1e6), steps=40, save_every=4).fit()
    assert skipped(tmp_path / "cut") == [30]
    assert len(journal(tmp_path / "cut", "skip")) == 1
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_lasting_trouble_rolls_back_keeps_live_changes_and_passes_over_its_data(tmp_path):
    def make(folder, **options):
        options |= {"steps": 40, "anchor_every": 10, "max_skips": 3, "save_every": 3, "keep": 1}
        return toy.run(folder, **poisoned({26, 27, 28}), **options)

    begun = tmp_path / "begun"
    make(begun, hooks={"stop": toy.on_step(1, lambda run: run.send("stop"))}).fit()
    sr.send(begun, "set", lr=0.003, at=22)
    make(whole := shutil.copytree(begun, tmp_path / "whole")).fit()
    for kill in (24, 27, 33):
        with pytest.raises(toy.Crash):
            make(cut := shutil.copytree(begun, tmp_path / f"cut-{kill}"), crash_at=kill).fit()
        make(cut).fit()

        assert_identical(whole, cut)
        [rollback] = journal(cut, "rollback")
        assert (rollback["step"], rollback["to"]) == (28, 20)
        assert skipped(cut) == []
        assert [row["lr"] for row in rows(cut)] == [0.01] * 22 + [0.003] * 18
        assert make(cut).replay(tmp_path / f"again-{kill}").step == 40


def test_nan_for_good_stops_with_the_good_checkpoints_kept(tmp_path):
    with pytest.raises(sr.Diverged, match="3 rollbacks"):
        toy.run(tmp_path, **poisoned(range(23, 300)), steps=100, save_every=5).fit()
    assert [entry["past"]["tries"] for entry in journal(tmp_path, "rollback")] == [1, 2, 3]
    assert sr.status(tmp_path).state == "failed"
    cli("checkpoints", tmp_path, "--verify")
    rescued = sr.load_weights(tmp_path / "aside" / "before-rollback")
    assert rescued.step >= 22
    for weights in (rescued, sr.load_weights(tmp_path)):
        assert all(tensor.isfinite().all() for tensor in weights.tensors.values())


def test_weights_that_overflow_reach_no_checkpoint(tmp_path):
    ruin = toy.on_step(7, lambda run: run.model[0].weight.data.fill_(math.inf))
    with pytest.raises(sr.Diverged, match="weights are not finite"):
        toy.run(tmp_path, steps=7, save_every=1, keep=9, hooks={"ruin": ruin}).fit()
    assert [row["step"] for row in cli("checkpoints", tmp_path, "--json").json] == list(range(7))


@pytest.mark.parametrize("spread", [0.05, 0.5, 1.5, 3])
def test_noise_alone_is_no_spike(spread):
    draw, guard, config = random.Random(0), Guard(), sr.Config()
    for step in range(5000):
        loss = min((0.01 + math.exp(-step / 100)) * draw.lognormvariate(0, spread), 20)
        assert not guard.is_spike("train", loss, config.spike_factor)
        assert guard.record_healthy(step, "train", loss, config)


@pytest.mark.parametrize(
    "case",
    ["0.5% positives", "Cauchy", "fivefold", "fiftyfold", "second loss term", "actor-critic"],
)
def test_a_healthy_run_ends_as_with_the_guard_off(case):
    [make] = [make for name, make in benchmark.HEALTHY.items() if case in name]
    on, off = (benchmark.train(make, 0, steps=250, spike_factor=factor) for factor in (10, 0))
    assert on.first_trouble is None
    assert benchmark.are_identical(on, off)


@pytest.mark.parametrize("case", ["SGD's rate", "Adam's rate", "multiplies", "wrong sign"])
def test_a_blow_up_is_rolled_back_before_it_overflows(case):
    [make] = [make for name, make in benchmark.DIVERGING.items() if case in name]
    assert benchmark.ONSET < benchmark.train(make, 0).first_rollback < benchmark.ONSET + 100


def test_a_blow_up_is_judged_the_same_after_a_kill_and_its_messages_name_the_switch(
    tmp_path, capsys
):
    def start(folder, **options):
        def loss(model, batch):
            step = batch[2][0].item() // 10 + 1
            return toy.loss(model, batch) * (2 ** (step - 30) if 30 < step < 62 else 1)

        task = sr.Task(toy.Augmented(3000), loss, shuffle=False)
        options |= {"steps": 70, "anchor_every": 20, "save_every": 3, "clip": 1}
        toy.run(folder, tasks=task, **options).fit()

    start(tmp_path / "whole")
    said = [line for line in capsys.readouterr().err.splitlines() if "far above" in line]
    assert len(said) >= 11
    assert all("--spike-factor 0" in line for line in said)
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", crash_at=50)
    start(tmp_path / "cut")
    assert [entry["to"] for entry in journal(tmp_path / "cut", "rollback")] == [20]
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_a_spike_that_comes_again_and_again_is_data(tmp_path):
    toy.run(tmp_path, **poisoned({15, 20, 25, 30, 35}, 1e6), steps=40).fit()
    assert skipped(tmp_path) == [15, 20, 25]


@pytest.mark.parametrize("obstacle", ["step 0 is damaged", "no room for a copy"])
def test_a_rollback_needs_only_its_anchor(tmp_path, monkeypatch, capsys, obstacle):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    def obstruct(run):
        if obstacle == "no room for a copy":
            monkeypatch.setattr("steadyrun.base.files.blocks", blocks_unless_copying)
            return
        for name in CheckpointCatalog(Folder(run.folder)).state_at(0).files:
            (run.folder / "checkpoints" / name).write_bytes(b"damaged")

    def blocks_unless_copying(path, blocks=files.blocks):
        is_copying = any((tmp_path / "hard" / "aside").glob(".partial-*"))
        return full() if is_copying else blocks(path)

    options = {"steps": 30, "anchor_every": 10, "max_skips": 3, "save_every": 3}
    toy.run(tmp_path / "easy", **poisoned({26, 27, 28}), **options).fit()
    hooks = {"obstruct": toy.on_step(25, obstruct)}
    toy.run(tmp_path / "hard", **poisoned({26, 27, 28}), **options, hooks=hooks).fit()
    assert "before the rollback is not kept" in capsys.readouterr().err
    assert_identical(tmp_path / "easy", tmp_path / "hard")


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4, 32])
def test_the_defaults_never_fire_on_a_classifier_that_fits_real_data(tmp_path, batch_size):
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    task = sr.Task((x.float() / 16, y), lambda model, b: F.cross_entropy(model(b[0]), b[1]))
    toy.run(
        tmp_path, model=model, tasks=task, steps=2500, batch_size=batch_size, log_every=100
    ).fit()
    assert journal(tmp_path, "skip") == []


@pytest.mark.slow
def test_a_diverged_process_exits_with_status_1(tmp_path, spawn):
    output = spawn(*toy.command(tmp_path / "run", steps=200, lr=1e30)).finish(status=1)
    assert "diverged" in output


def test_a_lower_rate_after_divergence_applies_from_the_anchor(tmp_path):
    options = {"steps": 60, "save_every": 5, "optimizer": lambda m: torch.optim.SGD(m.parameters())}
    with pytest.raises(sr.Diverged):
        toy.run(tmp_path / "run", lr=3, **options).fit()
    toy.run(tmp_path / "run", lr=0.01, **options).fit()
    toy.run(tmp_path / "calm", lr=0.01, **options).fit()
    assert_identical(tmp_path / "run", tmp_path / "calm")


def test_statistics_that_overflow_under_a_finite_loss_are_a_skip(tmp_path):
    def loss(model, batch):
        return toy.loss(model, (batch[0] * (1e20 if batch[2][0] == 10 else 1), batch[1]))

    model, task = toy.model(batch_norm=True), sr.Task(toy.Augmented(), loss, shuffle=False)
    toy.run(tmp_path, model=model, tasks=task, steps=3).fit()
    assert skipped(tmp_path) == [2]
    assert model[1].running_var.isfinite().all()

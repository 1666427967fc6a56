import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr
from steadyrun.recipes import optimizers
from tests import toy
from tests.support import assert_identical, rows


@pytest.mark.parametrize("clip", [None, 0.05])
def test_fit_gives_the_weights_of_a_hand_written_loop(tmp_path, clip):
    data = toy.Augmented(40)
    loader = DataLoader(TensorDataset(data.x, data.y), batch_size=8)
    ours, theirs = toy.model(dropout=0), toy.model(dropout=0)
    config = sr.Config(epochs=3, clip=clip)
    task = sr.Task(loader, toy.loss)
    sr.Run(tmp_path, ours, optimizer=toy.adamw, tasks=task, config=config).fit()

    optimizer = toy.adamw(theirs)
    for batch in [*loader] * 3:
        optimizer.zero_grad()
        toy.loss(theirs, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(theirs.parameters(), clip)
        optimizer.step()
    tolerance = 1e-6 if clip else 0
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("micro", [1, 3, 8])
def test_accumulation_is_weighted_by_count_and_bears_a_masked_micro_batch(tmp_path, micro):
    torch.manual_seed(0)
    data = [torch.randint(10, (length,)) for length in (3, 200, 17, 5, 90, 4, 60, 31)]
    data[3] = torch.full((5,), -100)
    model = nn.Embedding(10, 10)
    reference = copy.deepcopy(model)

    def collate(examples):
        return pad_sequence(examples, batch_first=True, padding_value=-100)

    def loss(model, batch):
        return F.cross_entropy(model(batch.clamp(min=0)).flatten(0, 1), batch.flatten())

    task = sr.Task(data, loss, collate=collate, count=lambda batch: (batch >= 0).sum())
    options = {"steps": 1, "batch_size": 8, "micro_batch_size": micro}
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    toy.run(tmp_path, model=model, tasks=task, optimizer=sgd, **options).fit()
    expected = loss(reference, collate(data))
    expected.backward()
    torch.testing.assert_close(model.weight, reference.weight - reference.weight.grad)
    assert rows(tmp_path)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_batch_with_nothing_to_count_is_skipped_and_is_no_trouble(tmp_path):
    task = sr.Task(toy.Augmented(), toy.loss, count=lambda batch: 0)
    assert toy.run(tmp_path, tasks=task, steps=25).fit().state == "finished"
    assert {(row["loss"], row["skipped"]) for row in rows(tmp_path)} == {(None, True)}


@pytest.mark.parametrize(
    ("name", "precision"),
    [("adamw", "bf16"), ("adam", "fp16"), ("sgd", "fp32"), ("adafactor", "fp32"), ("muon", "fp32")],
)
def test_each_optimizer_and_precision_learns_and_resumes_exactly(tmp_path, name, precision):
    def start(folder, **options):
        options |= {"precision": precision, "steps": 40, "save_every": 10, "evals": toy.val()}
        toy.run(folder, optimizer=lambda m: optimizers.build(m, name, 0.02, 0.01), **options).fit()

    start(tmp_path / "whole")
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", crash_at=25)
    start(tmp_path / "cut")
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    curve = rows(tmp_path / "cut")
    assert curve[-1]["val/loss"] < 0.8 * curve[0]["val/loss"]


def test_overflow_in_fp16_lowers_the_scale_and_is_not_divergence(tmp_path):
    task = sr.Task(toy.Augmented(), lambda model, batch: 3000 * toy.loss(model, batch).float())
    toy.run(tmp_path, tasks=task, precision="fp16", steps=30, max_skips=3, rollbacks=0).fit()
    skipped = [row["step"] for row in rows(tmp_path) if row.get("skipped")]
    assert skipped[:5] == [1, 2, 3, 4, 5]
    assert len(skipped) < 20


def test_sparse_and_dense_optimizers_step_together_and_keep_their_proportion(tmp_path):
    def start(folder, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1))
        task = sr.Task((torch.arange(50), torch.randn(50, 1)), toy.loss)

        def both(model):
            sparse = torch.optim.SparseAdam(model[0].parameters(), lr=0.1)
            return {"sparse": sparse, "dense": torch.optim.AdamW(model[1].parameters(), lr=0.01)}

        options |= {"steps": 8, "lr": 0.2, "clip": 0.1, "save_every": 3}
        run = toy.run(folder, model=model, tasks=task, optimizer=both, **options)
        run.fit()
        return [optimizer.param_groups[0]["lr"] for optimizer in run.optimizers.values()]

    assert start(tmp_path / "whole") == pytest.approx([0.2, 0.02])
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", crash_at=5)
    start(tmp_path / "cut")
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_extra_values_rates_and_the_split_of_time_are_logged(tmp_path):
    def loss(model, batch):
        return {"loss": toy.loss(model, batch), "size": len(batch[0]), "outputs": batch[1]}

    task = sr.Task(toy.Augmented(), loss, count=lambda batch: 3 * len(batch[0]), unit="tokens")
    for steps in (2, 4):
        toy.run(tmp_path, tasks=task, steps=steps, micro_batch_size=6).fit()
    row = rows(tmp_path)[-1]
    assert (row["examples"], row["size"]) == (40, pytest.approx(0.6 * 6 + 0.4 * 4))
    assert row["tokens_per_s"] == pytest.approx(30 * row["steps_per_s"], rel=0.01)
    assert row["examples_per_s"] == pytest.approx(10 * row["steps_per_s"], rel=0.01)
    assert {"time/data", "time/compute", "time/save"} <= row.keys()
    assert "outputs" not in row


def test_fit_leaves_the_callers_generators_and_switches_alone(tmp_path):
    run = toy.run(tmp_path, steps=2, threads=2)
    before = torch.get_rng_state(), torch.get_num_threads()
    run.fit()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "constant", "warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "min_lr": 0.2}, [1 - 0.1 * step for step in range(8)]),
        ({"schedule": "cosine"}, [(1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]),
        (
            {"schedule": "cosine-restarts", "period": 2, "period_growth": 2, "min_lr": 0.2},
            [1, 0.6, 1, 0.8828, 0.6, 0.3172, 1, 0.9696],
        ),
        ({"schedule": "exponential", "period": 1, "decay_rate": 0.5}, [2**-t for t in range(8)]),
        (
            {"schedule": "wsd", "warmup": 2, "decay_fraction": 0.5},
            [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25],
        ),
        ({"schedule": lambda step: 1 / (1 + step)}, [1 / (1 + step) for step in range(8)]),
    ],
)
def test_schedules(tmp_path, options, expected):
    toy.run(tmp_path, steps=8, lr=1, **options).fit()
    assert [row["lr"] for row in rows(tmp_path)] == pytest.approx(expected, abs=1e-4)


def test_a_new_total_plans_the_rest_again_from_the_current_rate(tmp_path):
    longer = toy.on_step(2, lambda run: run.send("set", steps=7))
    toy.run(tmp_path, steps=4, lr=1, schedule="linear", hooks={"longer": longer}).fit()
    assert [row["lr"] for row in rows(tmp_path)] == pytest.approx(
        [1, 0.75, 0.5, 0.4, 0.3, 0.2, 0.1]
    )

import pytest
import torch
from torch import nn

import steadyrun as sr
from tests import toy
from tests.durability.processes import train
from tests.support import assert_identical, journal, lines, rows

VAL = toy.Augmented(11, seed=1, noise=0)


def predicting(model, batch):
    prediction = model(batch[0])[:, 0]
    return {"loss": toy.loss(model, batch), "prediction": prediction, "target": batch[1][:, 0]}


def scripted(scores):
    """A set whose score at each evaluation is read from `scores`, by step."""
    now = {"step": 0}

    def track(run, event):
        now["step"] = run.step

    spec = sr.Eval(VAL, lambda model, batch: torch.tensor(float(scores[now["step"]])))
    return {"evals": {"val": spec}, "hooks": {"track": track}, "eval_every": 1}


@pytest.mark.long
def test_one_pass_feeds_means_torchmetrics_and_functions_and_writes_outputs(tmp_path):
    import torchmetrics  # takes seconds, which collecting the other tests should not

    calls = []

    def counting(model, batch):
        calls.append(len(batch[0]))
        return {**predicting(model, batch), "note": [f"row {i}" for i in batch[2].tolist()]}

    metrics = {"mae": torchmetrics.MeanAbsoluteError(), "worst": lambda p, t: (p - t).abs().max()}
    spec, model = sr.Eval(VAL, counting, metrics=metrics, write=True), toy.model()
    result = toy.run(tmp_path, model=model, evals={"val": spec}, steps=3, batch_size=4).fit()
    assert calls == [4, 4, 3] * 2
    error = (model.eval()(VAL.x) - VAL.y).detach()
    expected = {
        "loss": error.square().mean(),
        "mae": error.abs().mean(),
        "worst": error.abs().max(),
    }
    assert result.scores == {f"val/{k}": pytest.approx(v.item()) for k, v in expected.items()}
    written = lines(tmp_path / "evals" / "val-00000003.jsonl")
    assert [record["note"] for record in written] == [f"row {i}" for i in range(11)]


def test_sets_are_scored_at_the_start_periodically_and_at_the_end_on_a_fixed_subset(tmp_path):
    seen = []

    def noting(model, batch):
        seen.append(batch[2].tolist())
        return toy.loss(model, batch)

    evals = {"val": VAL, "train": sr.Eval(toy.Augmented(), noting, examples=5)}
    toy.run(tmp_path, evals=evals, steps=7, eval_every=3).fit()
    for name in evals:
        assert [row["step"] for row in rows(tmp_path) if f"{name}/loss" in row] == [0, 3, 6, 7]
    assert seen == [seen[0]] * 4
    assert len(set(seen[0])) == 5
    assert seen[0] != list(range(5))


def test_timed_evaluations_only_report(tmp_path):
    toy.run(tmp_path, evals=toy.val(), steps=6, eval_every="1ms", delay=0.002).fit()
    assert [row["step"] for row in rows(tmp_path) if "val/loss" in row] == [0, 6]
    assert [row["step"] for row in lines(tmp_path / "evals" / "reports.jsonl")] == [1, 2, 3, 4, 5]
    assert {entry["step"] for entry in journal(tmp_path, "best")} <= {0, 6}


def test_patience_stops_at_the_same_step_after_a_kill_and_the_run_stays_finished(tmp_path):
    def start(folder, **options):
        options |= {"steps": 50, "patience": 3, "save_every": 1, "keep": 1}
        return toy.run(folder, **scripted([9, 8, 5, 6, 7, 6, 1]), **options).fit()

    assert start(tmp_path / "whole").step == 5
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", crash_at=5)
    for _ in range(2):
        result = start(tmp_path / "cut")
        assert (result.step, result.state, result.best_step) == (5, "finished", 2)
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert sr.load_weights(tmp_path / "cut").step == 2


@pytest.mark.parametrize(
    ("options", "ends", "best"),
    [({}, 6, 4), ({"tolerance": 0.5}, 3, 3), ({"tolerance": 0.5, "min_steps": 5}, 5, 4)],
)
def test_patience_with_a_tolerance_and_a_minimum_of_steps(tmp_path, options, ends, best):
    options = options | scripted([1, 2, 2.1, 2.2, 2.3, 0, float("nan"), 9])
    result = toy.run(tmp_path, steps=7, best="val/loss:max", patience=2, **options).fit()
    assert (result.step, result.best_step) == (ends, best)


def test_best_weights_later_than_the_resumed_checkpoint_are_set_aside(tmp_path):
    with pytest.raises(toy.Crash):
        toy.run(tmp_path, steps=9, save_every=2, crash_at=4, **scripted([5, 4, 6, 1])).fit()
    assert sr.load_weights(tmp_path).step == 3
    toy.run(tmp_path, steps=4, save_every=2, **scripted([5, 4, 6, 7, 8])).fit()
    assert sr.load_weights(tmp_path).step == 1


def test_the_average_follows_its_formula_and_is_what_is_scored_and_kept(tmp_path, capsys):
    model = toy.model()
    mean = model[0].weight.detach().clone()

    def follow(run, event):
        decay = min(0.5, (1 + event.step) / (10 + event.step))
        mean.mul_(decay).add_(model[0].weight.detach(), alpha=1 - decay)

    options = {"evals": toy.val(), "hooks": {"follow": sr.every(1, follow)}, "eval_every": 5}
    result = toy.run(tmp_path, model=model, steps=20, ema=0.5, **options).fit()
    assert "averaged weights" in capsys.readouterr().err
    torch.testing.assert_close(sr.load_weights(tmp_path, which="ema").tensors["0.weight"], mean)
    raw = sr.load_weights(tmp_path, which="latest").tensors["0.weight"]
    assert torch.equal(raw, model[0].weight)
    assert not torch.allclose(raw, mean)

    fresh = toy.model(seed=3)
    assert sr.load_weights(tmp_path, fresh).which == "best"
    score = sr.evaluate(fresh, sr.Eval(VAL, toy.loss, batch_size=10))["loss"]
    assert score == result.best_score


def test_tied_weights_are_averaged_under_each_of_their_names(tmp_path):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1))
    model[1].weight = model[0].weight
    toy.run(tmp_path, model=model, steps=5, ema=0.9).fit()
    tensors = sr.load_weights(tmp_path, which="ema").tensors
    assert torch.equal(tensors["0.weight"], tensors["1.weight"])
    assert not torch.equal(tensors["1.weight"], model[1].weight)


def test_weights_that_a_run_lacks_are_refused_by_name(tmp_path):
    toy.run(tmp_path, steps=2).fit()
    for message, choice in {
        "no best weights": {"which": "best"},
        "not trained with --ema": {"which": "ema"},
        "It has: 0, 2": {"step": 1},
    }.items():
        with pytest.raises(sr.BadInput, match=message):
            sr.load_weights(tmp_path, **choice)
    with pytest.raises(sr.BadInput, match="does not fit"):
        sr.load_weights(tmp_path, nn.Linear(6, 1))


def test_a_follower_remembers_and_bears_a_checkpoint_going_away(tmp_path):
    def follower(**options):
        return sr.follow(tmp_path, toy.model(), {"val": sr.Eval(VAL, toy.loss)}, **options)

    toy.run(tmp_path, steps=8, save_every=2, keep=9, evals=toy.val(), eval_every=2).fit()
    recorded = {row["step"]: row.get("val/loss") for row in rows(tmp_path)}
    assert next(follower(each=True)) == {"step": 0, "val/loss": pytest.approx(recorded[0])}
    assert [row["step"] for row in follower()] == [8]
    for path in (tmp_path / "checkpoints").glob("00000004-*"):
        path.unlink()
    scored = {row["step"]: row["val/loss"] for row in follower(each=True)}
    assert scored == {step: pytest.approx(recorded[step]) for step in (2, 6)}


@pytest.mark.slow
def test_a_follower_keeps_up_with_a_live_run_and_ends_with_it(tmp_path, child):
    run = tmp_path / "run"
    trainer = child(train, run, steps="forever", save_every=5, keep=1, delay=0.01)
    trainer.until(lambda: (run / "status.json").exists() and sr.status(run).step >= 1)
    steps = []
    for row in sr.follow(run, toy.model(), {"val": sr.Eval(VAL, toy.loss)}):
        steps.append(row["step"])
        if len(steps) == 4:
            last = sr.send(run, "stop").step
    trainer.finish()
    assert steps == sorted(set(steps))
    assert steps[-1] == last

import math

import pytest
import torch

import steadyrun as sr
from steadyrun.runtime.world import World
from steadyrun.step.feed import Feed
from steadyrun.step.plan import FUNCTION, Plan
from steadyrun.step.progress import Progress
from tests import toy
from tests.support import assert_identical, rows


def pair(first=1.0, second=1.0):
    data = toy.Augmented()
    shares = {"a": first, "b": second}
    return {name: sr.Task((data.x, data.y), toy.loss, share=shares[name]) for name in shares}


def against_one(share):
    return lambda step: share(step) / (share(step) + 1)


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (pair(3, 1), lambda step: 0.75),
        (pair(sr.shares.moving(9, 1, 0.01)), against_one(lambda t: 1 + 8 * math.exp(-0.01 * t))),
        (
            pair(sr.shares.sigmoid(0, 4, middle=300, width=40)),
            against_one(lambda t: 4 / (1 + math.exp((300 - t) / 40))),
        ),
        (pair(sr.shares.piecewise({100: 3, 400: 0})), lambda t: 0.75 * (100 <= t < 400)),
        (pair(lambda step: step / 100), against_one(lambda t: t / 100)),
        (sr.shares.round_robin(pair()), lambda step: 1 - step % 2),
        (sr.shares.sequential(pair(), {"a": 250}), lambda step: float(step < 250)),
    ],
)
def test_observed_shares_match_each_schedule(tasks, expected):
    config = sr.Config(steps=600, batch_size=1)
    feed, progress = Feed(tasks, config, World(torch.device("cpu"))), Progress()
    plan = Plan(config, dict.fromkeys(tasks, FUNCTION), None, None)
    works = [feed.take(plan, progress) for _ in range(600)]
    assert [work.shares["a"] for work in works] == pytest.approx(list(map(expected, range(600))))
    for start in range(0, 600, 100):
        span = range(start, start + 100)
        observed = sum(works[step].task == "a" for step in span)
        assert observed == pytest.approx(sum(map(expected, span)), abs=4)


def test_adaptive_shares_follow_the_last_scores_and_resume_to_the_same_sequence(tmp_path):
    def fit(model, batch):
        return {"fit": 1 - toy.loss(model, batch)}

    def start(folder, **options):
        tasks = pair(sr.shares.Adaptive("val/fit", expected=0.9, alpha=2, epsilon=0.1), 0.5)
        evals = {"val": sr.Eval(toy.Augmented(11, noise=0), fit)}
        toy.run(folder, tasks=tasks, evals=evals, steps=30, eval_every=10, **options).fit()

    start(tmp_path / "whole")
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", save_every=4, crash_at=15)
    start(tmp_path / "cut")
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    curve = rows(tmp_path / "cut")
    for step in (0, 10, 20):
        weight = 1.1 - min(1, curve[step]["val/fit"] / 0.9) ** 2
        assert curve[step + 1]["task/a/share"] == pytest.approx(weight / (weight + 0.5))
    assert curve[-1]["task/a/examples"] + curve[-1]["task/b/examples"] == 300


def test_each_task_that_ran_since_the_last_row_logs_its_loss(tmp_path):
    toy.run(tmp_path, tasks=sr.shares.round_robin(pair()), steps=4, log_every=2).fit()
    for row in rows(tmp_path):
        assert row["task/b/loss"] == row["loss"] != row["task/a/loss"]


def test_a_share_can_be_set_live(tmp_path):
    silence = toy.on_step(4, lambda run: run.send("set", "share.a=0"))
    toy.run(tmp_path, tasks=pair(), steps=12, hooks={"silence": silence}).fit()
    assert len({row["task/a/examples"] for row in rows(tmp_path)[3:]}) == 1

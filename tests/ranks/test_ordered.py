"""--parallel ordered: the same bits on any number of ranks."""

import os
import signal
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.runtime import ordered_sum
from tests import support, toy
from tests.ranks import sentences
from tests.ranks.sentences import Model, Sentences, rank, task, train
from tests.ranks.test_recipes import commands
from tests.ranks.test_resume import await_pause

pytestmark = pytest.mark.slow


def everything(folder, *, pause_at=None, die_at=None, **options):
    """Uneven and masked micro-batches, an unused head, and several buckets."""
    hooks = {
        "pause": toy.on_step(pause_at, lambda run: run.send("pause")),
        "die": toy.on_step(die_at, lambda run: rank() and os.kill(os.getpid(), signal.SIGKILL)),
    }
    tasks = sentences.two_tasks() | {"words": task(data=Sentences(masked=range(0, 37, 2)))}
    settings = {"steps": 20, "batch_size": 13, "parallel": "ordered", "clip": 0.5, "ema": 0.9}
    settings |= {"schedule": "cosine", "eval_every": 4, "save_every": 3} | options
    with mock.patch.object(ordered_sum, "_BUCKET_BYTES", 500):
        train(folder, tasks=tasks, evals=sentences.val(), hooks=hooks, **settings)


def steer(world, folder):
    await_pause(world, folder, 7)
    assert sr.send(folder, "set", lr=0.05).step == 7


def test_three_ranks_then_two_then_one_end_as_one_process_does(tmp_path, ranks):
    calm, shaken = tmp_path / "calm", tmp_path / "shaken"
    steer(world := ranks(1, everything, calm, pause_at=7), calm)
    sr.send(calm, "continue")
    world.results()

    steer(world := ranks(3, everything, shaken, pause_at=7), shaken)
    world.kill()
    assert (two := ranks(2, everything, shaken, die_at=14)).wait() == [1, -signal.SIGKILL]
    (one := ranks(1, everything, shaken)).results()

    starts = support.journal(shaken, "start")
    assert [start["environment"]["processes"] for start in starts] == [3, 2, 1]
    assert 0 < starts[1]["step"] < starts[2]["step"]
    support.assert_identical(shaken, calm)
    assert sr.load_weights(shaken).step == sr.load_weights(calm).step
    assert "warning" not in (two.output + one.output).lower()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_has_the_bits_of_plain_accumulation_where_ddp_has_not(tmp_path, ranks, precision):
    options = {"micro_batch_size": 2, "steps": 8, "precision": precision}
    ranks(1, everything, tmp_path / "plain", parallel="ddp", **options).results()
    ranks(3, everything, tmp_path / "ordered", **options).results()
    ranks(2, everything, tmp_path / "ddp", parallel="ddp", **options).results()
    support.assert_identical(tmp_path / "ordered", tmp_path / "plain")
    assert support.saved_bytes(tmp_path / "ddp") != support.saved_bytes(tmp_path / "plain")


def train_recipes(folder, commands):
    flags = ["--steps", 3, "--batch-size", 10, "--log-every", 1, "--parallel", "ordered"]
    with mock.patch("steadyrun.store.plot.save"):
        for name, words in commands.items():
            support.cli("train", *words, *flags, "--run", folder / name)


def test_every_recipe_has_the_same_bits_on_one_rank_and_on_two(tmp_path, ranks):
    words = commands(tmp_path)
    train_recipes(tmp_path / "one", words)
    ranks(2, train_recipes, tmp_path / "two", words).results()
    for name in words:
        support.assert_identical(tmp_path / "two" / name, tmp_path / "one" / name)
        recorded = (tmp_path / "two" / name / "settings.toml").read_text()
        assert "\nmicro_batch_size = 2\n" in recorded
        assert "\nthreads = 1\n" in recorded


def beyond_the_promise(folder):
    train(folder / "norm", model=Model(batch_norm=True), parallel="ordered", steps=2, batch_size=1)
    ready_made = sr.Task(DataLoader(toy.Augmented(), batch_sampler=[[0, 1], [2, 3, 4]]), toy.loss)
    with pytest.raises(sr.BadInput, match="ready-made batch"):
        toy.run(folder / "batches", tasks=ready_made, parallel="ordered", steps=2).fit()


def test_what_it_cannot_cover_is_said(tmp_path, ranks):
    (world := ranks(2, beyond_the_promise, tmp_path)).results()
    assert world.output.count("batch-norm statistics") == 1
    assert "Only 1 of the 2 ranks" in world.output


def test_a_script_gets_one_thread_and_its_own_back(tmp_path):
    seen, before = [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        hooks = {"look": toy.on_step(1, lambda run: seen.append(torch.get_num_threads()))}
        toy.run(tmp_path, parallel="ordered", steps=1, hooks=hooks).fit()
        assert (seen, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(before)

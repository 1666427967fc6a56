import json
import shutil

import pytest
import torch

import steadyrun as sr
from steadyrun.recipes.ctr.metrics import auc
from tests.recipes.ctr.samples import write_criteo, write_shop
from tests.recipes.killing import assert_survives_a_kill, finish
from tests.support import cli

pytestmark = pytest.mark.long


@pytest.fixture
def shop(tmp_path):
    return write_shop(tmp_path / "shop.csv")


def predictions(target, data):
    return [json.loads(line) for line in cli("predict", target, data).out.splitlines()]


@pytest.mark.parametrize("model", ["wdl", "deepfm", "dlrm"])
def test_each_model_learns_and_its_export_predicts_the_same(shop, tmp_path, model):
    run, out = tmp_path / "run", tmp_path / "out"
    cli("train", "ctr", shop, "--run", run, "--model", model, "--ignore", "user_id", "--steps", 60)
    cli("export", run, out)
    test = write_shop(tmp_path / "test.csv", 300, seed=1)
    scores = cli("eval", run, test, "--json").json
    assert scores["auc"] > 0.8
    assert cli("eval", out, test, "--json").json == scores

    rows = predictions(out, write_shop(tmp_path / "new.csv", 300, seed=1, labelled=False))
    assert (rows[7]["line"], rows[7]["id"]) == (9, "r7")
    labels = [int(line[-1]) for line in test.read_text().splitlines()[1:]]
    assert auc([row["probability"] for row in rows], labels) == pytest.approx(scores["auc"], 1e-3)


@pytest.mark.parametrize("ignored", ["price", "user_id,city"])
def test_a_table_may_have_only_categories_or_only_numbers(shop, tmp_path, ignored):
    cli("train", "ctr", shop, "--run", tmp_path / "run", "--ignore", ignored, "--steps", 30)
    assert cli("eval", tmp_path / "run", shop, "--json").json["auc"] > 0.65


def test_labels_of_one_kind_are_refused_before_a_run_is_made(shop, tmp_path):
    refused = cli("train", "ctr", shop, "--run", tmp_path / "run", "--positive", "yes", status=2)
    assert "No training row is a click" in refused.err
    assert not (tmp_path / "run").exists()


def test_a_table_too_large_for_any_machine_is_refused(shop, tmp_path):
    flags = ("--buckets", 2**32, "--width", 2**20)
    refused = cli("train", "ctr", shop, "--run", tmp_path / "run", *flags, status=2)
    assert "Lower --buckets" in refused.err


def test_a_save_writes_little_more_than_the_rows_that_were_read(tmp_path):
    run = tmp_path / "run"
    options = ("--buckets", 5000, "--steps", 5, "--val-fraction", 0, "--weight-decay", 0.1)
    cli("train", "ctr", write_criteo(tmp_path / "day.txt"), "--run", run, *options)
    before, after = (sr.load_weights(run, step=step).tensors["table.weight"] for step in (0, 5))
    assert 0 < (before != after).any(1).sum() < 50 * 39

    cli("resume", run, "--steps", 10)
    *_, older, newer = cli("checkpoints", run, "--json").json
    added = sum((run / name).stat().st_size for name in {*newer["files"]} - {*older["files"]})
    assert added < 2 * after.nbytes / 10


def test_a_later_day_starts_from_an_earlier_run_with_its_hashes_and_bins(shop, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    flags = ("--model", "dlrm", "--width", 4, "--numbers", "user_id", "--val-fraction", 0)
    cli("train", "ctr", shop, "--run", first, "--steps", 10, "--buckets", 77, *flags)
    later = write_shop(tmp_path / "later.csv", 100, seed=2)
    cli("train", "ctr", later, "--run", second, "--init-from", first, "--steps", 0)
    wanted = predictions(first, shop)
    shutil.rmtree(first)
    cli("resume", second)
    assert predictions(second, shop) == wanted


@pytest.mark.slow
def test_a_sharded_run_with_dense_gradients_learns_what_a_sparse_one_does(shop, tmp_path):
    train = ("train", "ctr", shop, "--steps", 10, "--dropout", 0, "--val-fraction", 0)
    finish((*train, "--parallel", "fsdp", "--run", tmp_path / "sharded"), ranks=2)
    cli(*train, "--run", tmp_path / "sparse")
    weights = [sr.load_weights(tmp_path / name).tensors for name in ("sharded", "sparse")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_ends_identical(shop, tmp_path, ranks):
    options = ("--steps", 30, "--eval-every", 8)
    assert_survives_a_kill(tmp_path, ("train", "ctr", shop, *options), ranks)


def test_a_run_keeps_the_roles_that_it_began_with(tmp_path, monkeypatch):
    path = write_shop(tmp_path / "a.csv", 60)
    words = ("train", "ctr", path, "--run", tmp_path / "run", "--steps")
    cli(*words, 1)
    monkeypatch.setattr("steadyrun.recipes.ctr.columns._guess", lambda *_: "--categories")
    assert "numbers (1): price" in cli(*words, 2).err

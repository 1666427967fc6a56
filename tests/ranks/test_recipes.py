"""Every recipe and every kind of data, on two ranks."""

from unittest import mock

import pytest
from torch.utils.data import DataLoader, IterableDataset

import steadyrun as sr
from steadyrun.runtime import parallel
from tests import support, toy
from tests.ranks import sentences
from tests.recipes.classify import reviews
from tests.recipes.ctr.samples import write_shop
from tests.recipes.qa import samples as qa

pytestmark = pytest.mark.slow


def commands(folder):
    (text := folder / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 200)
    labelled = reviews.write_lines(folder / "reviews.txt", 60)
    squad = qa.write_squad(folder / "squad.json", qa.paragraphs(20))
    bert, reader = reviews.save_encoder(folder / "bert"), qa.save_encoder(folder / "reader")
    scratch = "--model scratch --layers 1 --width 16 --heads 2 --context 16 --sample-tokens 2"
    return {
        "lm": ["lm", text, *scratch.split(), "--recompute", "--dropout", 0.1],
        "lstm": ["classify", labelled, *reviews.TINY, "--adversarial", "at"],
        "encoder": ["classify", labelled, "--model", bert, "--adversarial", "at+vat"],
        "qa": ["qa", squad, "--model", reader],
        "ctr": ["ctr", write_shop(folder / "shop.csv", 100), "--buckets", 50],
    }


def train_all(folder, commands, mode):
    flags = ["--steps", 2, "--batch-size", 8, "--micro-batch-size", 4, "--log-every", 1]
    with (
        mock.patch.object(parallel, "_SMALLEST_UNIT", 500),
        mock.patch("steadyrun.store.plot.save"),
    ):
        for name, words in commands.items():
            support.cli("train", *words, *flags, "--run", folder / mode / name, "--parallel", mode)


def test_every_recipe_trains_on_two_ranks_as_on_one(tmp_path, ranks):
    words = commands(tmp_path)
    train_all(tmp_path / "one", words, "ddp")
    ranks(2, in_each_mode, tmp_path / "two", words).results()
    for name in words:
        single = support.curve(tmp_path / "one" / "ddp" / name)
        for mode in ("ddp", "fsdp"):
            for mine, row in zip(
                support.curve(tmp_path / "two" / mode / name), single, strict=True
            ):
                assert mine == pytest.approx(row, abs=1e-3), (name, mode)
        assert support.saved_bytes(tmp_path / "two" / "local" / name)[0] == 2


def in_each_mode(folder, commands):
    for mode in ("ddp", "fsdp", "local"):
        train_all(folder, commands, mode)


class Flow(IterableDataset):
    def __iter__(self):
        data = toy.Augmented()
        return (data[index] for index in range(len(data)))


def kinds_of_data():
    return {
        "stream": {"tasks": sr.Task(Flow(), toy.loss)},
        "batches": {"tasks": sr.Task(DataLoader(Flow(), 5), toy.loss)},
        "workers": {"loader_workers": 1},
    }


def stopped_and_not(folder):
    stop = {"stop": toy.on_step(3, lambda run: run.send("stop"))}
    for name, hooks in (("calm", {}), ("stopped", stop), ("stopped", {})):
        for kind, options in kinds_of_data().items():
            evals = {"val": sr.Eval(Flow(), toy.loss)}
            sentences.fit(
                toy.run(folder / name / kind, epochs=2, evals=evals, hooks=hooks, **options)
            )


def test_streams_and_loader_workers_resume_and_end_together(tmp_path, ranks):
    ranks(2, stopped_and_not, tmp_path).results()
    for kind in kinds_of_data():
        support.assert_identical(tmp_path / "stopped" / kind, tmp_path / "calm" / kind)
        assert support.rows(tmp_path / "calm" / kind)[-1]["examples"] == 2 * 37

import contextlib
import itertools
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, journal, rows, saved_bytes


def crashed(folder, step, **options):
    with pytest.raises(toy.Crash):
        toy.run(folder, crash_at=step, **options).fit()


def recording(seen):
    def loss(model, batch):
        seen.extend(batch[2].tolist())
        return toy.loss(model, batch)

    return loss


def test_resuming_at_every_step_changes_nothing_and_sees_each_example_once_per_epoch(tmp_path):
    options = {"epochs": 3, "micro_batch_size": 2, "ema": 0.9, "schedule": "cosine", "warmup": 2}
    toy.run(tmp_path / "whole", **options).fit()
    seen, result = [], None
    while not result or result.state != "finished":
        task = sr.Task(toy.Augmented(), recording(seen))
        stop = sr.every(1, lambda run, event: run.send("stop"))
        result = toy.run(tmp_path / "cut", tasks=task, hooks={"stop": stop}, **options).fit()
    assert len(journal(tmp_path / "cut", "start")) == result.step == 12
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    epochs = [seen[start : start + 37] for start in range(0, len(seen), 37)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(37))] * 3
    assert epochs[0] != epochs[1]


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    size=st.integers(1, 40),
    batch=st.integers(1, 12),
    micro=st.integers(1, 12),
    save_every=st.integers(1, 7),
    kills=st.lists(st.integers(1, 25), min_size=1, max_size=3),
)
def test_no_run_differs_ends_early_or_repeats_an_example(size, batch, micro, save_every, kills):
    def start(folder, crash_at=None):
        def note(run, event):
            by_step[event.step] = seen[:]
            seen.clear()

        task = sr.Task(toy.Augmented(size), recording(seen))
        options = {"batch_size": batch, "micro_batch_size": micro, "save_every": save_every}
        hooks = {"note": sr.every(1, note)}
        return toy.run(
            folder, tasks=task, epochs=2, crash_at=crash_at, hooks=hooks, **options
        ).fit()

    seen, by_step = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        start(Path(scratch, "whole"))
        by_step.clear()
        for step in kills:
            with contextlib.suppress(toy.Crash):
                start(Path(scratch, "cut"), step)
        assert start(Path(scratch, "cut")).step == -(-2 * size // batch)
        assert_identical(Path(scratch, "whole"), Path(scratch, "cut"))
    examples = [index for step in sorted(by_step) for index in by_step[step]]
    assert sorted(examples[:size]) == sorted(examples[size:]) == list(range(size))


@pytest.mark.slow
def test_augmentation_is_the_same_with_and_without_loader_workers(tmp_path):
    toy.run(tmp_path / "whole", steps=12).fit()
    crashed(tmp_path / "cut", 7, steps=12, save_every=3, loader_workers=2)
    toy.run(tmp_path / "cut", steps=12, loader_workers=2).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_a_resume_reads_no_more_at_a_late_step_than_at_an_early_one(tmp_path):
    class Counted(toy.Augmented):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    def reads_to_resume(step):
        for total in (step, step + 1):
            data = Counted()
            task = sr.Task(data, toy.loss)
            toy.run(tmp_path / str(step), tasks=task, steps=total, batch_size=1).fit()
        return data.reads

    assert reads_to_resume(10) == reads_to_resume(1500)


def test_evaluation_and_sampling_never_reach_the_weights(tmp_path):
    def sample(run, event):
        with run.inference() as model:
            model(torch.randn(4, 6))
        torch.rand(9)

    def weights(name, **options):
        model = toy.model(batch_norm=True)
        toy.run(tmp_path / name, model=model, steps=15, ema=0.9, **options).fit()
        return saved_bytes(tmp_path / name)

    asked = toy.on_step(4, lambda run: run.send("eval"))
    never = weights("never")
    assert weights("3", evals=toy.val(), eval_every=3, hooks={"s": sr.every(3, sample)}) == never
    assert weights("7", evals=toy.val(), eval_every=7, hooks={"s": sr.every(7, sample)}) == never
    assert weights("asked", evals=toy.val(), hooks={"ask": asked}) == never


def test_a_finished_run_trains_no_further_step_and_hands_back_its_weights(tmp_path):
    first, second, seen = toy.model(), toy.model(seed=5), []
    toy.run(tmp_path, model=first, steps=5).fit()
    task = sr.Task(toy.Augmented(), recording(seen))
    assert toy.run(tmp_path, model=second, tasks=task, steps=5).fit().step == 5
    assert seen == []
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_the_first_weights_are_kept_even_if_the_script_seeds_nothing(tmp_path):
    toy.run(tmp_path / "whole", steps=6).fit()
    crashed(tmp_path / "cut", 1, steps=6)
    toy.run(tmp_path / "cut", model=toy.model(seed=9), steps=6).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_a_new_rate_and_a_higher_total_are_honoured_and_journaled(tmp_path):
    toy.run(tmp_path / "cut", steps=5).fit()
    toy.run(tmp_path / "cut", steps=9, lr=0.002).fit()
    [entry] = journal(tmp_path / "cut", "command")
    assert (entry["step"], entry["values"]) == (5, {"steps": 9, "lr": 0.002})
    change = toy.on_step(5, lambda run: run.send("set", lr=0.002))
    toy.run(tmp_path / "whole", steps=9, hooks={"change": change}).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_a_rate_edited_in_the_optimizer_counts_as_a_change(tmp_path):
    toy.run(tmp_path, steps=2).fit()
    toy.run(tmp_path, steps=4, optimizer=lambda m: torch.optim.AdamW(m.parameters(), 0.5)).fit()
    assert [row["lr"] for row in rows(tmp_path)] == [0.01, 0.01, 0.5, 0.5]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"seed": 1}, "seed was 0 and is now 1"),
        (lambda: {"tasks": sr.Task(toy.Augmented(seed=3), toy.loss)}, "data of train"),
        (lambda: {"model": nn.Linear(6, 1)}, "0.weight was F32 .16, 6. and is now absent"),
        (lambda: {"model": toy.model(dropout=0.5)}, "layers"),
        (lambda: {"optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.1)}, "SGD"),
    ],
)
def test_another_seed_data_or_model_is_refused_and_nothing_is_touched(tmp_path, change, named):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    toy.run(tmp_path, steps=3).fit()
    before = contents()
    with pytest.raises(sr.BadInput, match=f"{named}.*name another folder"):
        toy.run(tmp_path, steps=6, **change()).fit()
    assert contents() == before


def test_a_script_that_failed_before_its_first_step_may_be_mended(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"):
        toy.run(tmp_path, model=nn.Linear(5, 1), steps=3).fit()
    assert toy.run(tmp_path, steps=3).fit().step == 3


def test_another_micro_batch_goes_on_and_says_that_rounding_will_differ(tmp_path, capsys):
    toy.run(tmp_path, steps=2).fit()
    toy.run(tmp_path, steps=4, micro_batch_size=3).fit()
    assert "micro-batch size from 10 to 3" in capsys.readouterr().err


def test_a_frozen_layer_and_a_head_without_gradients_yet_come_back(tmp_path):
    def start(folder, **options):
        torch.manual_seed(0)
        model = nn.ModuleDict({"body": nn.Linear(6, 4), "a": nn.Linear(4, 1), "b": nn.Linear(4, 1)})
        model["body"].requires_grad_(False)

        def through(head):
            return lambda model, batch: toy.loss(lambda x: model[head](model["body"](x)), batch)

        tasks = {head: sr.Task(toy.Augmented(), through(head)) for head in "ab"}
        tasks = sr.shares.sequential(tasks, {"a": 5})
        toy.run(folder, model=model, tasks=tasks, steps=10, save_every=2, **options).fit()

    start(tmp_path / "whole")
    for step in (3, 9):
        with pytest.raises(toy.Crash):
            start(tmp_path / "cut", crash_at=step)
    start(tmp_path / "cut")
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert sum(name.endswith("exp_avg") for name in saved_bytes(tmp_path / "cut")[1]) == 4


def test_the_state_of_hooks_and_things_is_restored_by_name(tmp_path):
    class Tally:
        def __init__(self):
            self.draws = []

        def __call__(self, run, event):
            self.draws.append(torch.rand(()).item())

        def state_dict(self):
            return {"draws": self.draws}

        def load_state_dict(self, state):
            self.draws = state["draws"]

    def start(folder, **options):
        tally, model = Tally(), toy.model()
        optimizer = toy.adamw(model)
        own = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        hooks = {
            "tally": sr.reporting(sr.every(1, tally)),
            "own": sr.every(1, lambda *_: own.step()),
        }
        options |= {"optimizer": optimizer, "hooks": hooks, "state": {"schedule": own}}
        toy.run(folder, model=model, steps=8, save_every=3, **options).fit()
        return tally.draws

    whole = start(tmp_path / "whole")
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", crash_at=5)
    assert start(tmp_path / "cut") == whole
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert [row["lr"] for row in rows(tmp_path / "cut")][::2] == [0.01, 0.005, 0.0025, 0.00125]


@pytest.mark.plots
def test_curves_hold_one_value_per_step_in_tensorboard_too(tmp_path):
    crashed(tmp_path, 150, steps=160, save_every=100)
    assert rows(tmp_path)[-1]["step"] == 149
    toy.run(tmp_path, steps=160, save_every=100, lr=0.001).fit()
    assert [row["step"] for row in rows(tmp_path)] == list(range(1, 161))
    loaders = (LegacyEventFileLoader(str(path)) for path in (tmp_path / "tensorboard").iterdir())
    events = itertools.chain.from_iterable(loader.Load() for loader in loaders)
    shown = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "loss"]
    assert Counter(step for step, _ in shown) == Counter(range(1, 161))
    assert dict(shown) == {row["step"]: pytest.approx(row["loss"]) for row in rows(tmp_path)}
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_frozen_weights_can_be_left_out_and_are_then_checked(tmp_path):
    def partly_frozen(seed=0):
        model = toy.model(seed)
        model[0].requires_grad_(False)
        return model

    options = {"steps": 6, "save_every": 2, "save_frozen": False}
    toy.run(tmp_path / "whole", model=partly_frozen(), **options).fit()
    crashed(tmp_path / "cut", 5, model=partly_frozen(), **options)
    with pytest.raises(sr.BadInput, match=r"frozen parameter 0\.weight"):
        toy.run(tmp_path / "cut", model=partly_frozen(seed=1), **options).fit()
    toy.run(tmp_path / "cut", model=partly_frozen(), **options).fit()
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert list(sr.load_weights(tmp_path / "cut").tensors) == ["4.weight", "4.bias"]


def test_what_a_hook_thaws_or_puts_in_eval_mode_stays_so(tmp_path):
    def start(folder, **options):
        model = toy.model()
        model[0].requires_grad_(False)
        thaw = toy.on_step(2, lambda run: (model[0].requires_grad_(True), model[3].eval()))
        options |= {"optimizer": torch.optim.AdamW(model.parameters()), "hooks": {"thaw": thaw}}
        toy.run(folder, model=model, steps=8, save_every=4, **options).fit()

    start(tmp_path / "whole")
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", crash_at=6)
    start(tmp_path / "cut")
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_scoring_leaves_a_table_that_lookups_rescale_alone(tmp_path):
    for name, evals in {
        "plain": None,
        "scored": {"val": (torch.arange(50), torch.ones(50, 1))},
    }.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 4, max_norm=0.5), nn.Linear(4, 1))
        task = sr.Task((torch.arange(50), torch.zeros(50, 1)), toy.loss)
        toy.run(tmp_path / name, model=model, tasks=task, evals=evals, steps=3).fit()
    assert saved_bytes(tmp_path / "plain") == saved_bytes(tmp_path / "scored")


def test_an_optimizer_that_another_run_has_used_starts_from_its_own_rate(tmp_path):
    model = toy.model()
    optimizer = toy.adamw(model)
    toy.run(tmp_path / "a", model=model, optimizer=optimizer, steps=3, schedule="cosine").fit()
    toy.run(tmp_path / "b", model=model, optimizer=optimizer, steps=2).fit()
    assert [row["lr"] for row in rows(tmp_path / "b")] == [0.01, 0.01]

import concurrent.futures
import contextlib
import io
import json
import signal
import sys
import threading
from collections import Counter
from typing import Literal

import pytest

import steadyrun as sr
from tests import toy
from tests.durability.processes import train
from tests.support import assert_identical, cli, journal, lines, rows, wait_until


@pytest.fixture
def live(tmp_path):
    """Start `run.fit()` on a thread, and return once it has made a step."""
    running = []

    def start(run):
        def ready():
            assert not future.done(), future.result()
            return rows(run.folder) and sr.status(run.folder).alive

        future = pool.submit(run.fit)
        running.append((run, future))
        wait_until(ready)
        return future

    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield start
        for run, future in running:
            if not future.done():
                with contextlib.suppress(sr.Error):  # it has answered a stop, and is leaving
                    sr.send(run.folder, "stop")


def endless(folder, **options):
    """However long a sender takes, the run reaches no anchor, and saves none."""
    return toy.run(folder, **{"steps": "forever", "delay": 0.003, "anchor_every": 10**9, **options})


def stopped_at(folder, step, **options):
    toy.run(
        folder, hooks={"stop": toy.on_step(step, lambda run: run.send("stop"))}, **options
    ).fit()


def rates(folder):
    return {row["step"]: row["lr"] for row in rows(folder) if "lr" in row}


def test_commands_are_answered_with_their_step(tmp_path, live):
    future = live(endless(tmp_path, evals=toy.val(), eval_every="never"))
    paused = cli("send", tmp_path, "pause", "--json").json["step"]
    assert (sr.status(tmp_path).state, sr.status(tmp_path).step) == ("paused", paused)
    assert sr.send(tmp_path, "save").step == paused
    assert cli("checkpoints", tmp_path, "--json").json[-1]["step"] == paused
    assert "val/loss" in sr.send(tmp_path, "eval").message
    assert lines(tmp_path / "evals" / "reports.jsonl")[0]["step"] == paused
    assert "in settle" in sr.send(tmp_path, "stacks").message
    cli("send", tmp_path, "set", "lr=0.002", "batch-size=4", "clip=0.5", "weight_decay=0.2")
    assert sr.send(tmp_path, "stop", at=paused + 3).step == paused + 3
    assert sr.status(tmp_path).pending == [f"stop (at step {paused + 3})"]
    sr.send(tmp_path, "continue")
    assert (future.result().step, future.result().state) == (paused + 3, "stopped")
    assert [rates(tmp_path)[paused + n] for n in (0, 1)] == [0.01, 0.002]
    assert rows(tmp_path)[-1]["examples"] == 10 * paused + 12
    assert toy.run(tmp_path, steps=paused + 5, evals=toy.val()).fit().state == "finished"


def test_stop_is_answered_once_the_run_is_saved(tmp_path, live):
    live(endless(tmp_path))
    step = sr.send(tmp_path, "stop").step
    assert (sr.status(tmp_path).state, sr.load_weights(tmp_path).step) == ("stopped", step)


def test_bad_commands_are_refused_with_the_choices_and_the_run_is_unharmed(tmp_path, live):
    live(endless(tmp_path / "run"))
    sr.send(tmp_path / "run", "pause")
    for words, expected in {
        "svae": "Did you mean 'save'",
        "set lrr=1": "Did you mean 'lr'",
        "set lr=nan": "finite number",
        "set precision=auto": "Give a value",
        "set lr=-1": "at least 0",
        "set lr": "NAME=VALUE",
        "set seed=3": "Choose from",
        "set share.other=1": "Choose from: train",
        "set schedule=cosine": "needs a total",
        "set steps=0": "steps is a total",
        "set patience=2": "Unknown metric",
        "rewind": "Usage: rewind STEP",
        "rewind 999999": "It has: 0",
        "save now": "Usage: save",
        "save --at 0": "has passed",
        "eval": "no evaluation set",
    }.items():
        assert expected in cli("send", tmp_path / "run", *words.split(), status=2).err
    step = sr.send(tmp_path / "run", "stop").step
    stopped_at(tmp_path / "alone", step, steps="forever")
    assert_identical(tmp_path / "run", tmp_path / "alone")


def test_a_run_that_is_not_alive_keeps_a_set_and_refuses_the_rest(tmp_path):
    stopped_at(tmp_path, 3, steps=6)
    assert "not alive" in cli("send", tmp_path, "save", status=1).err
    assert cli("send", tmp_path, "set", "lr=0.5", "--json").json["step"] is None
    assert sr.status(tmp_path).pending == ["set lr=0.5"]
    toy.run(tmp_path, steps=6).fit()
    assert list(rates(tmp_path).values()) == [0.01] * 3 + [0.5] * 3
    assert "does not exist" in cli("send", tmp_path / "nowhere", "save", status=2).err


def test_a_live_set_stands_until_a_later_start_gives_that_setting_a_new_value(tmp_path):
    stopped_at(tmp_path, 2, steps=8, lr=0.1)
    sr.send(tmp_path, "set", lr=0.2)
    stopped_at(tmp_path, 4, steps=8, lr=0.1)
    stopped_at(tmp_path, 6, steps=8, lr=0.1, clip=5)
    toy.run(tmp_path, steps=8, lr=0.3, clip=5).fit()
    assert list(rates(tmp_path).values()) == [0.1] * 2 + [0.2] * 4 + [0.3] * 2


def test_a_new_flag_after_a_crash_is_not_undone_by_an_older_command(tmp_path, live):
    crash = threading.Event()
    hook = sr.every(1, lambda run, event: crash.is_set() and toy.crash(run))
    future = live(endless(tmp_path, hooks={"crash": hook}))
    step = sr.send(tmp_path, "set", lr=0.2, batch_size=3).step
    crash.set()
    assert isinstance(future.exception(), toy.Crash)
    toy.run(tmp_path, steps=step + 2, lr=0.003).fit()
    assert set(rates(tmp_path).values()) == {0.003}
    assert rows(tmp_path)[-1]["examples"] == 10 * step + 6


def test_a_users_typed_command_is_converted_journaled_and_applied_again(tmp_path, live):
    def make(folder, **options):
        run = endless(folder, **options)

        @run.command
        def shrink(run, factor: float, part: Literal["weight", "bias"] = "weight"):
            if factor > 1:
                raise ValueError("that would grow it")
            getattr(run.model[0], part).data.mul_(factor)
            return f"shrunk the {part}"

        return run

    live(make(tmp_path / "run"))
    assert "shrunk the bias" in cli("send", tmp_path / "run", "shrink", "0.5", "part=bias").out
    assert (
        "Usage: shrink FACTOR [PART]" in cli("send", tmp_path / "run", "shrink", "x", status=2).err
    )
    assert "would grow it" in cli("send", tmp_path / "run", "shrink", "2", status=2).err
    step = sr.send(tmp_path / "run", "stop").step
    assert make(tmp_path / "run").replay(tmp_path / "again").step == step
    with pytest.raises(sr.Error, match="differs"):
        endless(tmp_path / "run").replay(tmp_path / "without")


def test_a_hooks_command_for_later_survives_a_crash_and_is_applied_once(tmp_path):
    options = {"steps": 8, "save_every": 3}
    later = {"later": toy.on_step(2, lambda run: run.send("set", lr=0.5, at=5))}
    with pytest.raises(toy.Crash):
        toy.run(tmp_path, hooks=later, crash_at=4, **options).fit()
    toy.run(tmp_path, hooks=later, **options).fit()
    assert list(rates(tmp_path).values()) == [0.01] * 5 + [0.5] * 3


@pytest.mark.long
def test_rewind_sets_aside_the_curve_and_the_changes_made_on_it(tmp_path, live):
    run = tmp_path / "run"
    future = live(endless(run, keep_every=5))
    wait_until(lambda: len(rows(run)) > 6)
    sr.send(run, "pause")
    changed = sr.send(run, "set", lr=0.3).step
    sr.send(run, "pause", at=changed + 7)
    sr.send(run, "continue")
    wait_until(lambda: (now := sr.status(run)).step > changed and now.state == "paused")
    assert sr.send(run, "rewind", 5).step == rows(run)[-1]["step"] == 5
    assert [row["step"] for row in cli("checkpoints", run, "--json").json] == [0, 5]
    assert lines(run / "aside" / "metrics.jsonl")[-1]["lr"] == 0.3
    sr.send(run, "stop", at=changed + 3)
    sr.send(run, "continue")
    future.result()
    stopped_at(tmp_path / "alone", changed + 3, steps="forever")
    assert_identical(run, tmp_path / "alone")
    assert endless(run).replay(tmp_path / "again").step == changed + 3


def test_a_fork_goes_on_from_any_checkpoint_and_leaves_its_parent_alone(tmp_path):
    options = {"steps": 12, "keep_every": 4, "evals": toy.val(), "eval_every": 3}
    toy.run(tmp_path / "parent", **options).fit()
    before = (tmp_path / "parent" / "journal.jsonl").read_bytes()
    for name in ("same", "changed"):
        assert sr.fork(tmp_path / "parent", tmp_path / name, step=4) == 4
        assert (sr.status(tmp_path / name).step, sr.load_weights(tmp_path / name).step) == (4, 3)
    toy.run(tmp_path / "same", **options).fit()
    assert_identical(tmp_path / "parent", tmp_path / "same")
    toy.run(tmp_path / "changed", lr=0.001, **options).fit()
    assert list(rates(tmp_path / "changed").values()) == [0.01] * 4 + [0.001] * 8
    assert toy.run(tmp_path / "changed", **options).replay(tmp_path / "again").step == 12
    assert (tmp_path / "parent" / "journal.jsonl").read_bytes() == before
    with pytest.raises(sr.BadInput, match="already holds"):
        sr.fork(tmp_path / "parent", tmp_path / "same")


def test_a_replay_names_the_first_step_that_differs(tmp_path):
    toy.run(tmp_path / "run", steps=9).fit()
    nudge = toy.on_step(4, lambda run: run.model[0].bias.data.add_(1e-3))
    with pytest.raises(sr.Error, match="at step 5: the loss was"):
        toy.run(tmp_path / "run", steps=9, hooks={"nudge": nudge}).replay(tmp_path / "again")


@pytest.mark.slow
def test_a_run_steered_five_times_and_killed_three_times_replays_to_the_same_bits(tmp_path, child):
    run, options = tmp_path / "run", {"steps": "forever", "save_every": 7, "ema": 0.9}
    changes = [
        [{"lr": 0.004}, {"batch_size": 7}],
        [{"clip": 0.3}],
        [{"weight_decay": 0.1}],
        [{"lr": 0.02}],
    ]
    acknowledged = []
    for round, batch in enumerate(changes):
        trainer = child(train, run, delay=0.005, **options)
        trainer.until(lambda: not round or "Resuming" in trainer.output)  # noqa: B023
        for change in batch:
            trainer.until_step(run, max(acknowledged, default=0) + 4)
            acknowledged.append(sr.send(run, "set", **change).step)
        if round < 3:
            trainer.kill_group()
            assert sr.status(run).state == "dead"
    trainer.until_step(run, acknowledged[-1] + 3)
    last = sr.send(run, "stop").step
    trainer.finish()

    first, final = acknowledged[0], acknowledged[-1]
    assert list(rates(run).values()) == [0.01] * first + [0.004] * (final - first) + [0.02] * (
        last - final
    )
    toy.run(run, **options).replay(tmp_path / "again")
    assert_identical(run, tmp_path / "again")


SENDER = """
import json, sys, steadyrun as sr
for number in range(int(sys.argv[2]), 200, 4):
    try:
        print(json.dumps([number, sr.send(sys.argv[1], "note", number).step]))
    except sr.BadInput:
        print(json.dumps([number, None]))
"""


@pytest.mark.slow
def test_two_hundred_commands_from_four_senders_are_each_applied_once_or_refused(
    tmp_path, live, spawn
):
    run, applied = endless(tmp_path / "run"), []

    @run.command
    def note(run, number: int):
        assert number % 10
        applied.append((number, run.step))

    live(run)
    senders = [spawn("-c", SENDER, run.folder, first) for first in range(4)]
    answers = dict(json.loads(line) for s in senders for line in s.finish().splitlines())
    assert sorted(applied) == [(n, answers[n]) for n in range(200) if n % 10]
    assert [number for number in range(200) if answers[number] is None] == list(range(0, 200, 10))
    journaled = Counter(entry["args"][0] for entry in journal(run.folder, "command"))
    assert journaled == Counter(number for number, _ in applied)


def debugged(folder, typed, **options):
    sys.stdin = io.StringIO(typed)
    train(folder, **options)


@pytest.mark.slow
def test_the_debugger_opens_at_the_start_and_on_ctrl_c(tmp_path, child):
    start = child(debugged, tmp_path / "a", "p 'stands at', run.step\nc\n", steps=3, debug="start")
    assert "('stands at', 0)" in start.finish()

    options = {"steps": "forever", "debug": "interrupt", "delay": 0.01}
    trainer = child(debugged, tmp_path / "b", "run.send('stop')\nc\n", **options)
    trainer.until_step(tmp_path / "b", 2)
    trainer.send(signal.SIGINT)
    assert "(Pdb)" in trainer.finish()


def test_a_replay_scores_where_a_lowered_total_made_the_run_score(tmp_path):
    stopped_at(tmp_path / "run", 5, steps=20, evals=toy.val())
    sr.send(tmp_path / "run", "set", steps=5)
    for steps in (20, 9):
        toy.run(tmp_path / "run", steps=steps, evals=toy.val()).fit()
    toy.run(tmp_path / "run", steps=9, evals=toy.val()).replay(tmp_path / "again")
    assert [row["step"] for row in rows(tmp_path / "again") if "val/loss" in row] == [0, 5, 9]


def test_commands_wait_for_an_evaluation_that_a_signal_cut_short(tmp_path):
    def make(folder, **hooks):
        hooks["rarer"] = toy.on_step(4, lambda run: run.send("set", eval_every=100))
        return toy.run(folder, steps=9, evals=toy.val(), eval_every=4, hooks=hooks)

    make(tmp_path / "whole").fit()
    term = toy.on_step(4, lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(sr.Interrupted):
        make(tmp_path / "cut", term=term).fit()
    make(tmp_path / "cut").fit()
    assert [row["step"] for row in rows(tmp_path / "cut") if "val/loss" in row] == [0, 4, 9]
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_a_flag_that_does_not_fit_the_live_settings_refuses_the_start(tmp_path):
    stopped_at(tmp_path, 1, steps=9)
    sr.send(tmp_path, "set", schedule="cosine")
    stopped_at(tmp_path, 2, steps=9)
    with pytest.raises(sr.BadInput, match="needs a total"):
        toy.run(tmp_path, steps="forever", lr=0.5).fit()
    options = {"evals": {"new": toy.Augmented(5)}, "best": "new/loss:min"}
    assert toy.run(tmp_path, steps=4, **options).fit().best_step == 4


def test_a_later_flag_wins_over_a_queued_set(tmp_path):
    stopped_at(tmp_path, 1, steps=2)
    sr.send(tmp_path, "set", lr=0.5, batch_size=3)
    toy.run(tmp_path, steps=2, lr=0.002).fit()
    assert (rates(tmp_path)[2], rows(tmp_path)[-1]["examples"]) == (0.002, 13)


def test_a_hook_may_schedule_at_every_start(tmp_path):
    def plan(run, event):
        if isinstance(event, sr.events.Start):
            run.send("set", lr=0.5, at=3)

    for steps in (2, 4, 5):
        toy.run(tmp_path, steps=steps, hooks={"plan": plan}).fit()
    assert list(rates(tmp_path).values()) == [0.01] * 3 + [0.5] * 2
    assert len([e for e in journal(tmp_path, "command") if e["origin"] == "hook"]) == 1


def test_a_fork_has_the_settings_of_its_checkpoint_and_those_that_it_is_given(tmp_path):
    parent, options = tmp_path / "parent", {"steps": 6, "keep_every": 2}
    stopped_at(parent, 1, **options)
    sr.send(parent, "set", lr=0.2)
    stopped_at(parent, 4, **options)
    toy.run(parent, batch_size=3, **options).fit()
    sr.fork(parent, tmp_path / "branch", step=2, lr=0.01)
    assert sr.read_settings(tmp_path / "branch")["batch_size"] == 10
    toy.run(tmp_path / "branch", **options).fit()
    assert list(rates(tmp_path / "branch").values()) == [0.01, 0.2] + [0.01] * 4
    assert rows(tmp_path / "branch")[-1]["examples"] == 60


def test_a_fork_on_other_data_measures_its_epochs_and_its_best_afresh(tmp_path):
    toy.run(tmp_path / "parent", epochs=1, evals=toy.val()).fit()
    sr.fork(tmp_path / "parent", tmp_path / "branch")
    far = (toy.Augmented().x, toy.Augmented().y + 50)
    task = sr.Task(toy.Augmented(97), toy.loss)
    result = toy.run(tmp_path / "branch", epochs=1, tasks=task, evals={"val": far}).fit()
    assert (result.step, result.best_step) == (10, 10)

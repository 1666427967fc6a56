import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import steadyrun as sr
from tests import toy
from tests.durability import disk
from tests.durability.processes import command_line, train
from tests.support import assert_identical, cli, journal, rows, saved_bytes, wait_until

pytestmark = pytest.mark.slow

SETTINGS = {"steps": 8, "micro_batch_size": 2, "eval_every": 4, "save_every": 3, "ema": 0.9}


def fit(folder, **options):
    return toy.run(folder, evals=toy.val(), **SETTINGS | options).fit()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("whole"))
    return folder


def signalled(folder, phase, number):
    """Train, and get the signal in the middle of `phase`."""
    passes = itertools.count()

    def reach(place):
        if place == phase:
            os.kill(os.getpid(), number)

    def loss(model, batch):
        if model.training and next(passes) == 7:
            reach("accumulation")
        if not model.training and run.step == 4:
            reach("evaluation")
            assert phase != "evaluation" or next(passes) == 20, "it was not cut short"
        return toy.loss(model, batch)

    def sample(run):
        with run.inference():
            reach("sampling")
            wait_until(lambda: phase != "sampling" or run.stopping)

    def watch(operation):
        if operation == ("replace", "checkpoints/00000003-*-ema.safetensors", 0):
            reach("save")
            wait_until(lambda: phase != "save" or run.stopping)
        if operation == ("replace", "run.json", 0):
            reach("start")

    def await_save(run):
        wait_until(lambda: phase != "save" or run.stopping)

    hooks = {"sample": toy.on_step(5, sample), "await": toy.on_step(4, await_save)}
    tasks = sr.Task(toy.Augmented(), loss)
    run = toy.run(folder, tasks=tasks, evals=toy.val(), hooks=hooks, **SETTINGS)
    with disk.before(folder, watch):
        run.fit()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("phase", "steps"),
    [
        ("start", [0]),
        ("accumulation", [2]),
        ("save", [3, 4]),
        ("evaluation", [4]),
        ("sampling", [5]),
    ],
)
def test_a_signal_saves_at_the_next_boundary(tmp_path, child, whole, phase, steps, number):
    output = child(signalled, run := tmp_path / "run", phase, number).finish(128 + number)
    assert "Traceback" not in output
    assert saved_bytes(run)[0] in steps
    assert sr.status(run).state == "stopped"
    fit(run)
    assert_identical(run, whole)


def test_a_signal_to_the_whole_group_spares_the_loader_workers(tmp_path, child, whole):
    options = {**SETTINGS, "evals": toy.val(), "loader_workers": 2}
    process = child(train, run := tmp_path / "run", hold_at=2, **options)
    process.until((tmp_path / "held").exists)
    os.killpg(process.pid, signal.SIGTERM)
    (tmp_path / "go").touch()
    assert "Traceback" not in process.finish(143)
    assert saved_bytes(run)[0] == rows(run)[-1]["step"]
    fit(run)
    assert_identical(run, whole)


def stuck(folder, where):
    """Get one SIGINT, and then never reach the end of the step, or of the save."""

    def hang(run=None):
        (folder.parent / "held").touch()
        threading.Event().wait(600)

    def interrupt(run):
        signal.raise_signal(signal.SIGINT)
        if where == "hook":
            hang()

    def watch(operation):
        if operation.path.startswith("checkpoints/00000005"):
            hang()

    with disk.before(folder, watch):
        try:
            fit(folder, hooks={"interrupt": toy.on_step(5, interrupt)})
        except KeyboardInterrupt:
            sys.exit(130)


@pytest.mark.parametrize("where", ["hook", "save"])
def test_a_second_sigint_leaves_at_once_and_harms_nothing(tmp_path, child, whole, where):
    process = child(stuck, run := tmp_path / "run", where)
    process.until((tmp_path / "held").exists)
    process.send(signal.SIGINT)
    process.finish(130)
    assert saved_bytes(run)[0] < 5
    fit(run)
    assert not journal(run, "damage")
    assert_identical(run, whole)


def test_sigusr1_saves_and_goes_on(tmp_path, child, whole):
    options = {**SETTINGS, "evals": toy.val(), "keep": 9}
    process = child(train, run := tmp_path / "run", hold_at=5, **options)
    process.until((tmp_path / "held").exists)
    process.send(signal.SIGUSR1)
    (tmp_path / "go").touch()
    process.finish(0)
    assert 5 in [row["step"] for row in cli("checkpoints", run, "--json").json]
    assert_identical(run, whole)


def test_the_time_limit_saves_and_exits_75_and_each_start_makes_headway(tmp_path, child, whole):
    run, options = tmp_path / "run", {**SETTINGS, "evals": toy.val()}
    for step in (1, 2):
        child(train, run, max_time="1ms", **options).finish(75)
        assert saved_bytes(run)[0] == step
    child(train, run, max_time="1h", **options).finish(0)
    assert_identical(run, whole)


def test_the_time_limit_leaves_room_for_a_step(tmp_path):
    """The clock is set by `since`: of an hour, less is left than a step takes."""
    run = toy.run(tmp_path, steps="forever", max_time="1h")
    run._setup.hooks["slow"] = toy.on_step(
        2, lambda r: setattr(r._trainer.session.logger, "longest_step", 900)
    )
    with pytest.raises(sr.Interrupted) as stop:
        run.fit(since=time.time() - 3000)
    assert (stop.value.code, saved_bytes(tmp_path)[0]) == (75, 2)


def signalled_while_tokenising(words, number):
    from steadyrun.text import tokenising

    def encode(*args, real=tokenising._encode):
        os.kill(os.getpid(), number)
        return real(*args)

    tokenising._encode = encode
    command_line(words)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGUSR1, 0)]
)
def test_a_signal_while_tokenising_leaves_nothing_half_made(tmp_path, child, number, status):
    (text := tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    words = ["train", "lm", text, "--model", "scratch", "--tokenizer", "char", "--layers", 1]
    words += ["--width", 16, "--steps", 3, "--batch-size", 2, "--sample-every", "never", "--run"]
    process = child(signalled_while_tokenising, [*words, tmp_path / "run"], number)
    assert "Traceback" not in process.finish(status)
    assert status == 0 or not list(Path(os.environ["STEADYRUN_CACHE"]).rglob("*.tokens"))
    cli(*words, tmp_path / "run")
    cli(*words, tmp_path / "whole")
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("crash_at", [None, 1])
def test_handlers_are_put_back_however_fit_ends(tmp_path, crash_at):
    numbers, seen = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1), []
    before = [signal.getsignal(number) for number in numbers]
    hook = toy.on_step(1, lambda run: seen.extend(map(signal.getsignal, numbers)))
    try:
        fit(tmp_path, hooks={"look": hook}, crash_at=crash_at)
    except toy.Crash:
        assert crash_at
    assert len(seen) == 3 and not set(seen) & set(before)
    assert [signal.getsignal(number) for number in numbers] == before


def test_fit_works_off_the_main_thread(tmp_path, whole):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(fit, tmp_path).result().state == "finished"
    assert_identical(tmp_path, whole)


def ending_a_helper(folder):
    def helper(ready):
        ready.set()
        while True:
            time.sleep(0.01)

    def hook(run):
        process = multiprocessing.Process(target=helper, args=[ready := multiprocessing.Event()])
        process.start()
        ready.wait()
        process.terminate()
        process.join(60)
        assert process.exitcode == -signal.SIGTERM

    fit(folder, hooks={"fork": toy.on_step(1, hook)})


def test_a_process_that_a_hook_forks_can_still_be_terminated(tmp_path, child):
    child(ending_a_helper, tmp_path / "run").finish(0)

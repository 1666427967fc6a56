"""What happens around a run: terminals, clocks, disks, and words that mean to undo a flag."""

import errno
import math
import os
import signal
import sys
import time

import pytest

import steadyrun as sr
from steadyrun.control.journal import Journal
from steadyrun.text.token_file import TokenFile
from tests import toy
from tests.models.saved_models import save_with_transformers
from tests.recipes.classify import reviews
from tests.support import assert_identical, cli, journal, rows, wait_until

pytestmark = pytest.mark.long

TINY = ("--model", "scratch", "--layers", 1, "--heads", 1, "--width", 8, "--context", 8)
TINY += ("--sample-every", "never")


@pytest.fixture
def book(tmp_path):
    (path := tmp_path / "book.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 80)
    return path


@pytest.mark.parametrize("before", [signal.SIG_DFL, signal.SIG_IGN])
def test_a_hangup_saves_and_stops_unless_it_is_ignored(tmp_path, before):
    hooks = {"hang up": toy.on_step(3, lambda run: signal.raise_signal(signal.SIGHUP))}
    original = signal.signal(signal.SIGHUP, before)
    try:
        if before == signal.SIG_IGN:
            assert toy.run(tmp_path, steps=5, hooks=hooks).fit().step == 5
        else:
            with pytest.raises(sr.Interrupted, match="129"):
                toy.run(tmp_path, steps=5, hooks=hooks).fit()
            assert sr.status(tmp_path).saved["step"] == 3
        assert signal.getsignal(signal.SIGHUP) == before
    finally:
        signal.signal(signal.SIGHUP, original)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_scheduled_rewind_happens_once_whenever_it_is_killed(tmp_path, monkeypatch, moment):
    def start(folder):
        def schedule(run):
            if not journal(folder, "command"):
                with pytest.raises(sr.Error, match="still queued"):
                    sr.send(folder, "rewind", 2, at=6, timeout=0)
                wait_until(lambda: run._trainer.session.watcher.arrived)

        hooks = {"schedule": toy.on_step(1, schedule)}
        toy.run(folder, steps=8, save_every=2, keep=9, hooks=hooks).fit()

    def dying(self, kind, step, append=Journal.append, **details):
        if kind != "rewind":
            return append(self, kind, step, **details)
        if moment == "after":
            append(self, kind, step, **details)
        raise toy.Crash

    start(tmp_path / "whole")
    with monkeypatch.context() as patched, pytest.raises(toy.Crash):
        patched.setattr(Journal, "append", dying)
        start(tmp_path / "cut")
    start(tmp_path / "cut")
    assert [(entry["step"], entry["to"]) for entry in journal(tmp_path / "cut", "rewind")] == [
        (6, 2)
    ]
    assert_identical(tmp_path / "whole", tmp_path / "cut")


def test_commands_apply_in_order_of_arrival_whatever_the_senders_clocks(tmp_path, monkeypatch):
    toy.run(tmp_path, steps=1).fit()
    now = time.time_ns()
    for lr, clock in ((0.1, now + 10**13), (0.2, now), (0.3, 5)):
        with monkeypatch.context() as sender:
            sender.setattr(time, "time_ns", lambda clock=clock: clock)
            sr.send(tmp_path, "set", lr=lr)
    toy.run(tmp_path, steps=2).fit()
    sent = [entry["values"]["lr"] for entry in journal(tmp_path) if entry.get("origin") == "send"]
    assert (sent, rows(tmp_path)[-1]["lr"]) == ([0.1, 0.2, 0.3], 0.3)


def test_a_jump_of_the_clock_does_not_use_up_max_time(tmp_path, monkeypatch):
    def jump(run, real=time.time):
        monkeypatch.setattr(time, "time", lambda: real() + 7200)

    hooks = {"jump": toy.on_step(2, jump)}
    assert toy.run(tmp_path, steps=5, max_time="1h", hooks=hooks).fit().state == "finished"


@pytest.mark.parametrize("values", [{"epochs": 1e308}, {"weight_decay": 1e308}])
def test_a_number_that_would_overflow_is_refused_by_the_sender(tmp_path, values):
    toy.run(tmp_path, steps=1).fit()
    with pytest.raises(sr.BadInput, match="at most"):
        sr.send(tmp_path, "set", **values)
    assert toy.run(tmp_path, steps=2).fit().step == 2


def test_none_clears_the_mirror_and_the_time_limit(tmp_path, book, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--mirror", "copy", "--max-time", "1h", "--steps", 1)
    cli("train", "lm", book, "--run", "run", *TINY, *flags)
    cli("resume", "run", "--mirror", "none", "--max-time", "none", "--steps", 2)
    cli("resume", "run", "--steps", 3)
    settings = sr.read_settings("run")
    assert {settings.get(name, "none") for name in ("mirror", "max_time")} == {"none"}
    assert not (tmp_path / "none").exists()
    assert not list((tmp_path / "copy").rglob("step-00000002*"))


def test_a_stop_with_weights_that_are_not_finite_claims_no_save(tmp_path, capsys):
    def ruin(run):
        run.model[0].weight.data.fill_(math.inf)
        run.send("stop")

    toy.run(tmp_path, steps=9, save_every=2, hooks={"ruin": toy.on_step(5, ruin)}).fit()
    assert "Saved in" not in capsys.readouterr().err
    assert "the last checkpoint is of step 4" in sr.status(tmp_path).message


def test_an_exit_with_a_reason_shows_it_and_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("steadyrun.cli.commands.status.execute", lambda args: sys.exit("why"))
    assert "why" in cli("status", tmp_path, status=1).err


def test_an_exit_in_a_runs_command_is_a_refusal(tmp_path, capsys):
    def send(run):
        with pytest.raises(sr.Error, match="still queued"):
            sr.send(tmp_path, "leave", timeout=0)
        wait_until(lambda: run._trainer.session.watcher.arrived)

    run = toy.run(tmp_path, steps=3, hooks={"send": toy.on_step(1, send)})
    run.command(lambda run: sys.exit("why"), name="leave")
    assert run.fit().state == "finished"
    assert "leave raised SystemExit: why" in capsys.readouterr().err


@pytest.mark.slow
def test_a_closed_standard_error_does_not_stop_training(tmp_path, book, spawn):
    train = ("-m", "steadyrun", "train", "lm", book, "--run", tmp_path / "run", "--steps", 2)
    spawn(*train, *TINY, preexec_fn=lambda: os.close(2)).finish()
    assert sr.status(tmp_path / "run").state == "finished"


def test_a_script_with_no_standard_error_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert toy.run(tmp_path, steps=2, evals=toy.val()).fit().step == 2


def test_a_full_disk_shows_in_the_status(tmp_path, monkeypatch):
    seen = []

    def refuse(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(run):
        with monkeypatch.context() as full:
            full.setattr("steadyrun.base.files.write", refuse)
            run._trainer.session.watcher.publish()
            seen.append(cli("status", tmp_path).out)
        run._trainer.session.watcher.publish()
        seen.append(cli("status", tmp_path).out)

    toy.run(tmp_path, steps=3, hooks={"fill": toy.on_step(2, fill)}).fit()
    assert ["No space left" in " ".join(said.split()) for said in seen] == [True, False]


def test_a_token_file_that_is_overwritten_in_use_is_noticed(tmp_path, book):
    cli("encode", book, "--out", path := tmp_path / "book.tokens", "--tokenizer", "char")
    tokens, content = TokenFile(path), path.read_bytes()
    first = tokens.ids[:9].tolist()
    for changed in (content[:40] + b"\1\1" + content[42:], content[:30]):
        stamp = path.stat().st_ctime_ns
        wait_until(lambda c=changed, s=stamp: path.write_bytes(c) and path.stat().st_ctime_ns > s)
        with pytest.raises(sr.Damaged, match="overwritten"):
            tokens.ids[:9]
    path.write_bytes(content)
    assert tokens.ids[:9].tolist() == first


def test_a_refusal_names_the_data_file_that_changed(tmp_path, book):
    (other := tmp_path / "other.txt").write_text(book.read_text()[::-1])
    command = ("train", "lm", book, other, "--run", tmp_path / "run", *TINY)
    cli(*command, "--steps", 1)
    other.write_text(other.read_text() + "a lazy fox")
    refusal = cli(*command, "--steps", 2, status=2).err
    assert f"Changed since the last start: {other}." in refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("lm", "--model", "models/lm", "--sample-every", "never"),
        ("lm", "--model", "./models/lm/", "--lora", 2, "--sample-every", "never"),
        ("lm", "--tokenizer", "models/lm", *TINY),
        ("classify", "--model", "models/encoder"),
    ],
)
def test_a_run_from_a_relative_model_folder_replays_from_elsewhere(
    tmp_path, book, monkeypatch, flags
):
    monkeypatch.chdir(tmp_path)
    (models := tmp_path / "models").mkdir()
    if flags[0] == "lm":
        save_with_transformers(models / "lm", "llama")
    else:
        reviews.save_encoder(models / "encoder")
        reviews.write_lines(book, 20)
    cli("train", flags[0], book, "--run", "run", "--steps", 1, "--batch-size", 2, *flags[1:])
    monkeypatch.chdir(models)
    cli("replay", tmp_path / "run", tmp_path / "again")

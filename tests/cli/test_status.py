import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import steadyrun as sr
from steadyrun.control import lock
from steadyrun.control.status import Status, publish
from steadyrun.store.folder import Folder
from tests import toy
from tests.durability.processes import Child, train
from tests.support import cli, rows
from tests.web.runs import journal_set, make_run


def test_one_run_is_described_in_full(tmp_path):
    best = {"metric": "val/loss", "score": 1.5, "step": 2}
    saved = {"step": 2, "time": time.time() - 7200}
    folder = make_run(
        tmp_path / "run", state="running", steps=12, seconds_left=90, best=best, saved=saved
    )
    cli("send", folder, "set", "lr=0.5")
    with lock.hold(folder):
        out = cli("status", folder).out
    for fact in ("running", "3 of 12 (25%)", "1m30s", "val/loss 1.5 at step 2", "2h0", "lr=0.5"):
        assert fact in out


def test_json_is_an_object_for_one_run_and_a_list_for_several(tmp_path):
    one, two = make_run(tmp_path / "one", loss=1.0), make_run(tmp_path / "two", state="failed")
    record = cli("status", one, "--json").json
    assert [record[name] for name in ("state", "step", "steps", "loss")] == ["finished", 3, 3, 1]
    both = cli("status", one, two, "--json").json
    assert [(r["run"], r["state"]) for r in both] == [(str(one), "finished"), (str(two), "failed")]
    assert len(cli("status", one, two).out.splitlines()) == 3


def cells(out):
    return [re.split(" {2,}", line) for line in out.partition("differ:\n")[2].splitlines()]


def test_the_settings_that_differ_stand_beside_the_best_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    best = {"metric": "val/loss", "score": 1.5, "step": 2}
    make_run(Path("a"), best=best, settings={"clip": 1, "lora": 8, "notes": "mine"})
    changed = make_run(Path("b"), settings={"clip": 1.0, "mirror": "elsewhere"})
    for step, lr in ((2, 0.7), (2, 0.5), (9, 0.1)):  # never used, used, not yet reached
        journal_set(changed, step, lr=lr)
    assert cells(cli("status", "a", "b").out) == [
        ["run", "best", "lr", "lora"],
        ["a", "val/loss 1.5 at step 2", "0.01", "8"],
        ["b", "-", "0.01, then 0.5 from step 2", "-"],
    ]


def test_many_differences_get_a_row_each_and_a_damaged_run_has_none(tmp_path):
    one = make_run(tmp_path / "one", settings=dict.fromkeys("abcde", "x\x1b\n"))
    two, damaged = make_run(tmp_path / "two"), make_run(tmp_path / "damaged")
    damaged.settings.write_text("?")
    outcome = cli("status", one, two, damaged)
    assert cells(outcome.out)[2:] == [[name, r"x\x1b\n", "-", "?"] for name in "abcde"]
    assert "not compared" in outcome.err


@pytest.mark.long
def test_scripts_are_compared_by_what_they_trained_with_and_not_by_their_last_flags(tmp_path):
    a, b, fork = (tmp_path / name for name in ("a", "b", "fork"))
    toy.run(a, steps=4, lr=0.1, evals=toy.val()).fit()
    other = {"evals": {"val": toy.Augmented(5, seed=2, noise=0)}, "schedule": "constant"}
    toy.run(b, steps=2, lr=0.3, **other).fit()
    toy.run(b, steps=4, lr=0.1, **other).fit()
    out = cli("status", a, b).out
    names, _, second = cells(out)[:3]
    assert dict(zip(names, second, strict=True))["lr"] == "0.3, then 0.1 from step 2"
    assert "The set val holds different examples" in out
    sr.fork(a, fork, step=0, clip=0.5)
    toy.run(fork, steps=4, lr=0.1, evals=toy.val()).fit()
    names, _, second = cells(cli("status", a, fork).out)
    assert (names[2:], second[2:]) == (["clip"], ["0.5"])


def test_a_dead_run_is_never_older_than_its_last_save(tmp_path):
    options = {"steps": 99, "log_every": 50, "save_every": 7, "eval_every": 4, "evals": toy.val()}
    toy.run(tmp_path / "whole", **{**options, "log_every": 1}).fit()
    with pytest.raises(toy.Crash):
        toy.run(tmp_path / "run", **options, crash_at=15).fit()
    publish(Folder(tmp_path / "run"), Status(state="running", saved={"step": 0, "time": 0}))
    record, until = cli("status", tmp_path / "run", "--json").json, rows(tmp_path / "whole")[:15]
    assert (record["state"], record["step"], record["saved"]["step"]) == ("dead", 14, 14)
    assert record["loss"] == until[14]["loss"]
    assert record["best"]["score"] == min(row.get("val/loss", 9) for row in until)


@pytest.mark.parametrize("damage", [None, b"", b"[1]", b'{"state": "finished", "saved": 7}'])
def test_a_dead_run_stands_where_its_curve_ends(tmp_path, damage):
    folder = make_run(tmp_path / "run", state="running", step=1, loss=3.0, seconds_left=9)
    with folder.metrics.open("ab") as file:
        file.write(b'{"step": 4, "lo')
    if damage is not None:
        folder.status.write_bytes(damage)
    record = cli("status", folder, "--json").json
    assert (record["state"], record["step"], record["loss"]) == ("dead", 3, 1.0)
    assert record["seconds_left"] is None


def test_a_trainer_that_has_published_nothing_yet_is_alive(tmp_path):
    folder = make_run(tmp_path / "run")
    folder.status.unlink()
    with lock.hold(folder):
        assert cli("status", folder, "--json").json["state"] == "running"


@pytest.mark.parametrize(("age", "state"), [(0, "running"), (3600, "dead")])
def test_a_trainer_on_another_machine_is_believed_while_it_speaks(tmp_path, age, state):
    folder = make_run(tmp_path / "run", state="running")
    record = json.loads(folder.status.read_text())
    folder.status.write_text(json.dumps({**record, "host": "other", "time": time.time() - age}))
    assert cli("status", folder, "--json").json["state"] == state


def test_control_characters_never_reach_the_output(tmp_path):
    folder = make_run(tmp_path / "a\x1b[2J", message="b\x07\nstate", pending=["sample \x9b"])
    for words in ([folder], [folder, folder], [folder, "--json"]):
        out = cli("status", *words).out
        assert out.replace("\n", "").isprintable() and "\nstate\n" not in out


def test_a_bad_folder_is_bad_input(tmp_path):
    outcome = cli("status", make_run(tmp_path / "run"), tmp_path, status=2)
    assert "not a run folder" in outcome.err and outcome.out == ""


@pytest.mark.slow
def test_nothing_slow_is_imported(tmp_path):
    runs = [str(make_run(tmp_path / state, state=state)) for state in ("finished", "running")]
    words = ["-X", "importtime", "-m", "steadyrun", "status", *runs]
    imports = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    names = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "json" in names and not names & {"torch", "numpy", "rich"}


@pytest.mark.slow
def test_a_killed_trainer_is_told_from_a_live_one(tmp_path):
    run = tmp_path / "run"
    trainer = Child(tmp_path / "output.txt", train, [run], {"steps": 10**6, "hold_at": 50})
    try:
        trainer.until_step(run, 5)
        assert cli("status", run, "--json").json["state"] == "running"
    finally:
        trainer.kill_group()
    record, last = cli("status", run, "--json").json, rows(run)[-1]
    assert (record["state"], record["step"], record["loss"]) == ("dead", last["step"], last["loss"])

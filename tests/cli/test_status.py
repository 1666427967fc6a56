import json
import subprocess
import sys
import time

import pytest

from steadyrun.control import lock
from tests import toy
from tests.support import cli, rows
from tests.web.runs import make_run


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


def test_nothing_slow_is_imported(tmp_path):
    words = ["-X", "importtime", "-m", "steadyrun", "status", str(make_run(tmp_path / "run"))]
    imports = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    names = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "json" in names and not names & {"torch", "numpy", "rich"}


@pytest.mark.slow
def test_a_killed_trainer_is_told_from_a_live_one(tmp_path, spawn):
    run = tmp_path / "run"
    trainer = spawn(*toy.command(run, steps=10**6, delay=0.01))
    trainer.until_step(run, 5)
    assert cli("status", run, "--json").json["state"] == "running"
    trainer.kill_group()
    record, last = cli("status", run, "--json").json, rows(run)[-1]
    assert (record["state"], record["step"], record["loss"]) == ("dead", last["step"], last["loss"])

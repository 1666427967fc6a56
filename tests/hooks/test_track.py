"""Trackers with their real clients: MLflow on a store in a folder, and W&B offline."""

import http.server
import json
import threading

import pytest

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, cli, rows

SECRET = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")


def kill_and_resume(folder, make_hook):
    """The tracker is given rows past the checkpoint, which the second start makes again."""
    options = {"steps": 12, "save_every": 4, "evals": toy.val(), "eval_every": 3}
    with pytest.raises(toy.Crash):
        toy.run(folder, hooks={"track": (hook := make_hook())}, crash_at=8, **options).fit()
    hook._process.stdin.close()  # as the trainer's death would
    hook._process.wait(200)
    toy.run(folder, hooks={"track": make_hook()}, **options | {"steps": 14}).fit()


def points(folder, name):
    return [(row["step"], row[name]) for row in rows(folder) if name in row]


def holding_the_secret(folder):
    return [p for p in folder.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]


@pytest.mark.slow
def test_mlflow_has_one_run_with_one_point_for_each_step(tmp_path):
    import mlflow

    kill_and_resume(tmp_path / "run", lambda: sr.Track("mlflow", experiment_name="toys"))
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    for name in ("loss", "lr", "val/loss"):
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted((p.step, p.value) for p in history) == points(tmp_path / "run", name)
    assert len(points(tmp_path / "run", "loss")) == 14
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["steps"], run.data.tags["latest.steps"]) == ("12", "14")


def wandb_points(folder, name):
    history = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
        for items in (r.history.item for r in wandb_records(folder) if r.HasField("history"))
    ]
    return [(row["_step"], row[name]) for row in history if name in row]


def wandb_records(folder):
    parts = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return [record for path in parts for record in read_records(path)]


def read_records(path):
    """The records of an offline run, whose file is a log in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, payload = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) in range(1, 7):
            at += left
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        payload, at = payload + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(payload)
            payload = b""


@pytest.mark.slow
def test_wandb_has_one_run_with_one_point_for_each_step_and_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    kill_and_resume(tmp_path / "run", lambda: sr.Track("wandb", project="toys"))
    for name in ("loss", "val/loss"):
        assert wandb_points(tmp_path, name) == points(tmp_path / "run", name)
    records = wandb_records(tmp_path)
    runs = {(r.run.run_id, r.run.project) for r in records if r.HasField("run")}
    assert runs == {(json.loads((tmp_path / "run" / "run.json").read_text())["id"], "toys")}
    assert "batch_size" in {item.key for record in records for item in record.config.update}
    assert holding_the_secret(tmp_path) == []


@pytest.mark.slow
def test_a_loop_tells_its_rows_to_hooks_and_to_a_tracker(tmp_path):
    told = []

    def listen(loop, event):
        if isinstance(event, sr.events.Logged):
            told.append(event.row)

    hooks = {"track": sr.Track("wandb"), "listen": listen}
    loop = sr.Loop(tmp_path / "run", state={"model": toy.model()}, hooks=hooks, log_every=1)
    for number in loop.over(range(4)):
        loop.log(loss=1 / (number + 1))
    assert told == rows(tmp_path / "run")
    assert wandb_points(tmp_path, "loss") == points(tmp_path / "run", "loss") != []


@pytest.mark.slow
def test_a_tracker_that_fails_changes_nothing_and_catches_up_later(tmp_path, capsys):
    import mlflow

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(403, f"no such key as {SECRET}")

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        track = sr.Track(
            "mlflow", tracking_uri=f"http://me:{SECRET}@127.0.0.1:{server.server_port}"
        )
        toy.run(tmp_path / "run", steps=5, hooks={"track": track}).fit()
        server.shutdown()
    said = capsys.readouterr().err
    assert "mlflow failed" in said
    assert "the next start sends them" in said
    assert SECRET not in said
    assert holding_the_secret(tmp_path) == []
    toy.run(tmp_path / "plain", steps=5).fit()
    assert_identical(tmp_path / "run", tmp_path / "plain")

    toy.run(tmp_path / "run", steps=5, hooks={"track": sr.Track("mlflow")}).fit()
    [run] = (client := mlflow.MlflowClient()).search_runs(["0"])
    assert len(client.get_metric_history(run.info.run_id, "loss")) == 5


def test_the_flag_is_recorded_and_can_be_cleared(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(sr.Track, "_start", lambda self, folder: started.append(folder))
    (table := tmp_path / "clicks.csv").write_text("label,site\n" + "1,a\n0,b\n" * 20)
    cli("train", "ctr", table, "--run", tmp_path / "run", "--steps", 1, "--track", "mlflow")
    cli("resume", tmp_path / "run", "--steps", 2)
    cli("replay", tmp_path / "run", tmp_path / "again")
    cli("resume", tmp_path / "run", "--steps", 3, "--track", "none")
    assert started == [str(tmp_path / "run")] * 2


def test_mistakes_are_refused_before_training():
    with pytest.raises(sr.BadInput, match="Did you mean 'wandb'"):
        sr.Track("wanb")
    with pytest.raises(sr.BadInput, match="Choose from: experiment_id"):
        sr.Track("mlflow", experiment="toys")
    with pytest.raises(sr.BadInput, match="plain values"):
        sr.Track("wandb", config={"model": lambda: None})

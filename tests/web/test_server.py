import http.client
import json
import os
import re
import shutil
import socket
import time
from dataclasses import asdict
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest

from steadyrun.control.commands import Command
from steadyrun.control.inbox import Inbox
from steadyrun.control.journal import Journal
from steadyrun.store import metrics
from tests.support import cli
from tests.web.runs import journal_set, make_run, serving, write_rows, write_sample

ROUTES = ["GET /", "GET /api/runs", "GET /api/curves", "GET /api/sample", "POST /api/command"]
SET = {"words": ["set", "lr=0.5"]}


@pytest.fixture
def folder(tmp_path):
    return make_run(tmp_path / "run")


@pytest.fixture
def server(folder):
    with serving(folder) as running:
        yield running


def ask(server, route, query="", body=None, headers=None, token=None):
    method, path = route.split()
    if method == "POST" and not isinstance(body, bytes):
        body = json.dumps(SET if body is None else body)
    connection = http.client.HTTPConnection(*server.server_address)
    address = f"{path}?token={server.token if token is None else token}&{query}"
    connection.request(
        method, address, body, {"Content-Type": "application/json", **(headers or {})}
    )
    with connection.getresponse() as response:
        response.text = response.read().decode()
    connection.close()
    return response


def get(server, name, query=""):
    response = ask(server, f"GET /api/{name}", query)
    assert response.status == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)


def curves(server, query=""):
    while any(run["loaded"] < 1 for run in get(server, "runs")):
        pass
    return get(server, "curves", query)


@pytest.mark.parametrize("route", [*ROUTES, "GET /anything"])
def test_every_route_needs_the_token_a_loopback_host_and_our_origin(server, folder, route):
    port = server.server_address[1]
    refused = [ask(server, route, token=token) for token in ("", server.token[:-1], "%C3%A9%FF")]
    for host in ("example.test", f"localhost.example.test:{port}", "127.0.0.1.example.test", ""):
        refused.append(ask(server, route, headers={"Host": host}))
    for origin in ("http://example.test", "null", f"http://127.0.0.1:{port + 1}"):
        refused.append(ask(server, route, headers={"Origin": origin}))
    assert {response.status for response in refused} == {403}
    assert not any(server.token in response.text for response in refused)
    assert Inbox(folder).waiting() == []


def test_a_tunnel_may_change_the_port(server):
    headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert ask(server, "POST /api/command", headers=headers).status == 200


def test_the_page_is_on_loopback_under_a_strict_policy(server):
    response = ask(server, "GET /")
    policy = response.headers["Content-Security-Policy"]
    assert server.socket.getsockname()[0] == "127.0.0.1"
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "*" not in policy
    assert set(re.findall(r"https?://([\w.]+)", response.text)) == {"www.w3.org"}  # a namespace


@pytest.mark.parametrize(
    ("route", "options", "status"),
    [
        ("GET /../run.json", {}, 404),
        ("GET /api/command", {}, 404),
        ("GET /api/curves", {"query": "run=-1"}, 400),
        ("GET /api/curves", {"query": "first=nan"}, 400),
        ("GET /api/curves", {"query": "first=5&last=x"}, 400),
        ("GET /api/curves", {"query": "bucket=0"}, 400),
        ("GET /api/curves", {"query": "bucket=1e99"}, 400),
        ("POST /api/command", {"body": {"line": " "}}, 400),
        ("POST /api/command", {"body": {"line": "set 'lr=1"}}, 400),
        ("GET /api/sample", {"query": "name=../settings.toml"}, 400),
        ("POST /api/command", {"body": b"{"}, 400),
        ("POST /api/command", {"body": b"[" * 50_000}, 400),
        ("POST /api/command", {"body": {"words": []}}, 400),
        ("POST /api/command", {"body": {"words": ["set", 1]}}, 400),
        ("POST /api/command", {"body": {**SET, "at": "soon"}}, 400),
        ("POST /api/command", {"body": b"", "headers": {"Content-Length": "9999999"}}, 413),
        ("POST /api/command", {"headers": {"Content-Type": "text/plain"}}, 415),
    ],
)
def test_a_bad_request_is_refused_with_a_reason(server, folder, route, options, status):
    response = ask(server, route, **options)
    assert response.status == status and json.loads(response.text)["error"]
    assert Inbox(folder).waiting() == []


def test_commands_are_answered_as_by_send(server, folder):
    def send(*words):
        response = ask(server, "POST /api/command", body={"words": words})
        return response.status, response.text

    status, text = send("set", "lr=fast")
    assert status == 400 and "Bad lr" in text
    status, text = send("save")
    assert status == 409 and "not alive" in text
    status, text = send("set", "lr=0.5")
    assert status == 200 and "next start" in text
    assert get(server, "runs")[0]["status"]["pending"] == ["set lr=0.5"]


def test_a_curve_that_was_cut_back_and_has_grown_again_is_noticed(server, folder):
    for losses in ([3, 2, 1], [3, 2, 1, 5, 6], [3, 2, 1, 7, 8, 9], [3, 2], [4, 2, 1], [4, 2, 0]):
        write_rows(folder, ({"step": step, "loss": loss} for step, loss in enumerate(losses)))
        assert curves(server)[0]["values"] == losses
    folder.metrics.unlink()
    assert curves(server) == []


def test_torn_rows_and_values_that_are_no_numbers_are_left_out(server, folder):
    with folder.metrics.open("ab", buffering=0) as file:
        file.write(b'\0\0\n[]\n{"step": 4, "loss": null, "skipped": true, "a": NaN, "b": "x"}\n')
        file.write(b'{"step": 5, "lo')
        assert [(one["name"], one["steps"]) for one in curves(server)] == [("loss", [1, 2, 3])]
        file.write(b'ss": 0.5}\n')
    assert curves(server)[0]["steps"] == [1, 2, 3, 5]


@pytest.mark.slow
def test_a_million_steps_are_thinned_without_losing_an_extreme(server, folder):
    losses = {123_457: 99, 876_543: -5}
    rows = (b'{"step":%d,"loss":%d}\n' % (step, losses.get(step, 1)) for step in range(10**6))
    folder.metrics.write_bytes(b"".join(rows))
    assert get(server, "runs")[0]["loaded"] < 1
    (whole,) = curves(server)
    assert 400 < len(whole["steps"]) <= 1001
    assert (min(whole["lows"]), max(whole["highs"])) == (-5, 99)
    (close,) = curves(server, "first=123400&last=123500")
    assert close["steps"] == list(range(123_399, 123_502))
    assert close["values"][close["steps"].index(123_457)] == 99


def test_marks_and_settings_follow_the_surviving_history(server, folder):
    journal_set(folder, 1, lr=0.5)
    Journal(folder).append("skip", 2, cause="spike")
    journal_set(folder, 3, clip=2.0)
    Journal(folder).append("rollback", 3, id="a", to=0, past={}, cause="spikes")
    journal_set(folder, 3, lr=0.7)
    assert [mark["undone"] for mark in get(server, "runs")[0]["marks"]].count(True) == 1
    first = Journal(folder).entries[1]["id"]
    Journal(folder).append("rewind", 3, id="b", to=2, applied=[first])
    Journal(folder).append("start", 2)
    (run,) = get(server, "runs")
    assert [(mark["step"], mark["kind"]) for mark in run["marks"] if not mark["undone"]] == [
        (1, "change"),
        (0, "rollback"),
        (2, "rewind"),
        (2, "restart"),
    ]
    assert run["settings"] == {"lr": 0.5, "steps": 3}


def test_a_scheduled_command_counts_from_when_it_was_carried_out(server, folder):
    def schedule(name):
        command = Command(name, at=3, id=name)
        Journal(folder).append("command", 3, **asdict(command), lasting=False, received=0)

    def undone():
        return [mark["text"] for mark in get(server, "runs")[0]["marks"] if mark["undone"]]

    schedule("save")
    schedule("eval")
    Journal(folder).append("rewind", 2, id="a", to=1, applied=[])
    for kind, name in (("done", "save"), ("done", "eval"), ("refused", "eval")):
        Journal(folder).append(kind, 3, command=name, reason="no set")
    assert undone() == ["eval"]
    Journal(folder).append("rewind", 3, id="b", to=2, applied=[])
    assert undone() == ["save", "eval", "refused: no set"]


def test_a_change_after_a_kill_abandons_the_evaluations_that_came_later(server, folder):
    metrics.append_report(folder.evals / "reports.jsonl", {"step": 3, "val/loss": 1.0})
    Journal(folder).append("command", 3, **asdict(Command("eval", id="e")), lasting=False)
    Journal(folder).append("start", 1)
    assert [one["name"] for one in curves(server)] == ["loss", "val/loss"]
    journal_set(folder, 2, lr=0.5)
    assert [one["name"] for one in curves(server)] == ["loss"]


def test_samples_that_an_earlier_version_left_behind_a_rewind_are_not_listed(server, folder):
    old = [write_sample(folder, step, "before") for step in (1, 2)]
    for path in old:
        os.utime(path, (time.time() - 60,) * 2)
    Journal(folder).append("rewind", 3, id="b", to=1, applied=[])
    write_sample(folder, 3, "after")
    assert [sample["step"] for sample in get(server, "runs")[0]["samples"]] == [1, 3]


def test_reported_scores_are_shown_unless_a_rewind_abandoned_them(server, folder):
    Journal(folder).append("rewind", 3, id="b", to=1, applied=[])
    for step, branch in ((1, None), (3, None), (2, "b")):
        row = {"step": step, "val/loss": 1.0, "branch": branch}
        metrics.append_report(folder.evals / "reports.jsonl", row)
    assert [(one["name"], one["steps"]) for one in curves(server) if one["reported"]] == [
        ("val/loss", [1, 2])
    ]


def test_samples_are_the_runs_own_with_controls_spelled_out(server, folder):
    path = write_sample(folder, 2, "a\x1b[2Jb\u202e")
    write_sample(folder, 9, "from before a rewind")
    path.with_name("step-1.txt").symlink_to(folder.settings)
    assert [sample["name"] for sample in get(server, "runs")[0]["samples"]] == [path.name]
    assert get(server, "sample", f"name={path.name}")[0]["text"] == r"a\x1b[2Jb\u202e"


def test_a_damaged_or_deleted_run_does_not_hide_the_others(tmp_path):
    damaged, gone, whole = (make_run(tmp_path / name / "run") for name in "abc")
    damaged.journal.write_bytes(b"?\n" + damaged.journal.read_bytes())
    with serving(damaged, gone, whole) as server:
        shutil.rmtree(gone.path)
        runs = get(server, "runs")
        assert get(server, "curves", "run=0")[0]["values"] == [3, 2, 1]
    assert [run["name"] for run in runs] == ["a/run", "b/run", "c/run"]
    assert [bool(run["problems"]) for run in runs] == [True, True, False]


def test_watch_refuses_a_bad_folder_or_port(folder, server, tmp_path):
    assert "not a run folder" in cli("watch", tmp_path, status=2).err
    for port in (server.server_address[1], 70000):
        assert "--port" in cli("watch", folder, "--port", port, status=2).err


@pytest.mark.slow
def test_watch_serves_a_run_that_has_yet_to_begin(tmp_path, spawn):
    process = spawn("-m", "steadyrun", "watch", tmp_path / "runs" / "soon", "--port", 0)
    url = process.until(lambda: re.search(r"(http://\S+)\n", process.output))[1]
    assert "No run has begun" in process.output and not (tmp_path / "runs").exists()

    def state():
        with urlopen(url.replace("/?", "/api/runs?")) as response:
            return json.load(response)[0]["status"]["state"]

    assert state() == "waiting"
    make_run(tmp_path / "runs" / "soon")
    assert state() == "finished"


def test_watch_prints_its_address_and_neither_requests_nor_torch_get_further(folder, spawn):
    process = spawn("-X", "importtime", "-m", "steadyrun", "watch", folder, "--port", 0)
    url = urlsplit(process.until(lambda: re.search(r"(http://\S+)\n", process.output))[1])
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(
            f"GET /?{url.query}&\x1b[2J HTTP/1.0\r\nHost: localhost\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.0 200"
    process.terminate()
    output = process.finish(143)
    assert "[2J" not in output and "Traceback" not in output
    assert " numpy\n" in output and " torch\n" not in output

import http.server
import json
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants

from steadyrun.errors import BadInput
from steadyrun.models import hub
from steadyrun.readers import download

COMMIT = "0123456789abcdef0123456789abcdef01234567"
PATTERNS = ("config.json", "merges.txt", *hub.WEIGHTS)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A hub cache that holds someone/model, as the client lays it out."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    model = tmp_path / "models--someone--model"
    snapshot = model / "snapshots" / COMMIT
    for folder in (snapshot, model / "refs"):
        folder.mkdir(parents=True)
    (model / "refs" / "main").write_text(COMMIT)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).touch()
    return snapshot


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def answers(monkeypatch):
    """A hub of our own. Fill the list with the status, error code and body of its one answer."""
    answer, done = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not answer:
                done.wait()
                return
            status, code, body = answer
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(download, "_silent_until", 0.0)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield answer
        done.set()
        server.shutdown()


def test_a_path_that_exists_wins_over_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not hub.is_path("someone/model")
    assert all(
        map(hub.is_path, ["./model", "/model", "a/b/c", "~/model", "my model", "a--b", "a."])
    )
    (tmp_path / "someone" / "model").mkdir(parents=True)
    folder, revision = hub.fetch("someone/model", ["config.json"])
    assert (folder.resolve(), revision) == (tmp_path / "someone" / "model", None)


def test_a_folder_without_safe_weights_is_refused(tmp_path):
    with pytest.raises(BadInput, match="does not exist"):
        hub.fetch(str(tmp_path / "absent"), PATTERNS)
    with pytest.raises(BadInput, match=r"holds no model\.safetensors"):
        hub.fetch(str(tmp_path), PATTERNS)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(BadInput, match="only as a pickle"):
        hub.fetch(str(tmp_path), PATTERNS)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_offline_a_cached_copy_serves_in_silence(cache, offline, capfd, revision):
    assert hub.fetch("someone/model", PATTERNS, revision) == (cache, COMMIT)
    assert capfd.readouterr() == ("", "")


def test_offline_the_copy_that_transformers_made_of_gpt2_serves(cache, offline, tmp_path):
    (tmp_path / "models--someone--model").rename(tmp_path / "models--gpt2")
    assert hub.fetch("124M", PATTERNS) == (tmp_path / "models--gpt2/snapshots" / COMMIT, COMMIT)
    with pytest.raises(BadInput, match="no cached copy"):
        hub.fetch("someone/gpt2", PATTERNS)


@pytest.mark.parametrize("name", ["", "~nobody-here/model", "Once upon a time " * 20])
def test_what_cannot_be_a_path_is_refused(name):
    with pytest.raises(BadInput, match="Give a model's folder"):
        hub.fetch(name, PATTERNS)


def test_offline_without_a_whole_copy_says_so(cache, offline):
    for name, revision in (("someone/other", None), ("someone/model", "f" * 40)):
        with pytest.raises(BadInput, match=r"no cached copy.*out of reach"):
            hub.fetch(name, PATTERNS, revision)
    (cache / "model.safetensors").unlink()
    with pytest.raises(BadInput, match=r"holds no model\.safetensors"):
        hub.fetch("someone/model", PATTERNS)


def test_offline_half_of_the_shards_are_not_a_copy(cache, offline):
    (cache / "model.safetensors").rename(cache / "model-00001-of-00002.safetensors")
    with pytest.raises(BadInput, match="lacks some of the shards"):
        hub.fetch("someone/model", PATTERNS)
    (cache / "model-00002-of-00002.safetensors").touch()
    assert hub.fetch("someone/model", PATTERNS) == (cache, COMMIT)


def test_a_hub_that_never_answers_is_given_up_for_the_cache(cache, answers, monkeypatch):
    monkeypatch.setattr(download, "_PATIENCE_SECONDS", 0.1)
    assert hub.fetch("someone/model", PATTERNS) == (cache, COMMIT)


def test_a_hub_that_was_silent_is_not_waited_for_again(cache, answers, monkeypatch):
    monkeypatch.setattr(download, "_PATIENCE_SECONDS", 0.1)
    for _ in range(2):
        with pytest.raises(BadInput, match="out of reach"):
            hub.fetch("someone/other", PATTERNS)
        answers[:] = 404, "RepoNotFound", b""


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, "RepoNotFound", b""), "no model 'someone/other' on Hugging Face"),
        ((503, "", b""), "answered with error 503"),
        ((403, "GatedRepo", b""), "is gated"),
        ((200, "", b'{"id": "x", "siblings": [{"rfilename": "model.bin"}]}'), "only as a pickle"),
    ],
)
def test_the_hubs_refusals_are_explained(cache, answers, answer, message):
    answers += answer
    with pytest.raises(BadInput, match=message):
        hub.fetch("someone/other", PATTERNS)


def test_importing_it_imports_nothing_slow():
    slow = "{'torch', 'huggingface_hub', 'transformers'}"
    code = f"import sys, steadyrun.models.hub; assert not {slow} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_mirror_whose_listing_is_stale_still_serves(tmp_path, monkeypatch):
    files = {"config.json": b"{}", "model.safetensors": b"weights"}

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, siblings = self.path.partition("?")[0], [{"rfilename": name} for name in files]
            if "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
            elif path.endswith(f"/tree/{COMMIT}"):
                sizes = [{"path": name, "size": len(files[name])} for name in files]
                body = json.dumps([size | {"type": "file", "oid": "0"} for size in sizes]).encode()
            elif "/tree/" in path:
                return self.send_error(404)
            else:
                sha = COMMIT if COMMIT in path else "f" * 40
                body = json.dumps({"id": "x", "sha": sha, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", str(len(body)))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body * (self.command == "GET"))

        def do_GET(self):
            self.do_HEAD()

    fetch = f"from steadyrun.models import hub; print(hub.fetch('a/b', {PATTERNS})[1])"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for is_offline in "01":
            monkeypatch.setenv("HF_HUB_OFFLINE", is_offline)
            assert (
                subprocess.check_output([sys.executable, "-c", fetch], text=True) == f"{COMMIT}\n"
            )
        server.shutdown()

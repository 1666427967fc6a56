"""The page through a forwarded port, and of a trainer on another host that shares the folder."""

import contextlib
import fcntl
import json
import select
import socket
import socketserver
import threading

import pytest

from steadyrun.control import lock
from steadyrun.store.folder import Folder
from tests.durability.processes import train
from tests.support import cli, journal, rows
from tests.web.runs import make_run, serving, training

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.slow

# The page gives up on a request after a while. This makes the while short when the test says so.
IMPATIENT = """
const timeout = AbortSignal.timeout.bind(AbortSignal);
AbortSignal.timeout = (milliseconds) => timeout(window.patience ?? milliseconds);
"""


def on_another_host(folder, **options):
    """What a shared folder shows of another host: its name, and none of its locks."""
    socket.gethostname, fcntl.flock = lambda: "another-host", lambda fd, mode: None
    train(folder, **options)


class Tunnel(socketserver.ThreadingTCPServer):
    """Forwards a port of its own byte for byte, as `ssh -L` does."""

    daemon_threads = True

    def __init__(self, target):
        self.target, self.flowing = target, threading.Event()
        self.flowing.set()
        super().__init__(("127.0.0.1", 0), None)

    def finish_request(self, near, address):
        self.flowing.wait()
        with contextlib.suppress(OSError), socket.create_connection(self.target) as far:
            other = {near: far, far: near}
            while chunk := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(chunk)


@contextlib.contextmanager
def forwarded(server):
    with Tunnel(server.server_address) as tunnel:
        threading.Thread(target=tunnel.serve_forever, args=(0.01,), daemon=True).start()
        tunnel.url = f"http://localhost:{tunnel.server_address[1]}/?token={server.token}"
        try:
            yield tunnel
        finally:
            tunnel.flowing.set()
            tunnel.shutdown()


def test_a_run_is_steered_through_a_forwarded_port_that_hangs_and_recovers(page, tmp_path):
    state, save = page.locator("#runs .state"), page.get_by_role("button", name="Save", exact=True)
    with training(tmp_path / "run") as run, serving(run) as server, forwarded(server) as tunnel:
        page.add_init_script(IMPATIENT)
        page.goto(tunnel.url)
        expect(state).to_have_text("paused")
        page.evaluate("() => { window.patience = 300 }")
        tunnel.flowing.clear()
        expect(state).to_have_text("unknown")
        expect(save).to_be_disabled()
        page.evaluate("() => { delete window.patience }")
        tunnel.flowing.set()
        save.click()
        expect(page.locator("#answer.done p")).to_have_text("Step 0: done")
        assert journal(run, "command")[-1]["name"] == "save"


def test_a_server_that_is_gone_or_new_is_said_to_be(page, tmp_path):
    folder = make_run(tmp_path / "run", state="running", seconds_left=90)
    state, connection = page.locator("#runs .state"), page.locator("#connection")
    with serving(folder) as server, lock.hold(folder):
        page.goto(server.url)
        expect(state).to_have_text("running")
        expect(page.locator("#runs")).to_contain_text("1m 30s")
        server.shutdown()
        server.server_close()
        expect(state).to_have_text("unknown")
    expect(connection).to_have_text("Not connected: steadyrun watch is not answering.")
    expect(page.locator("#runs")).not_to_contain_text("1m 30s")
    assert "running" not in page.title()
    with serving(folder, port=server.server_address[1]):
        expect(connection).to_contain_text("out of date")
        page.reload()
        assert page.inner_text("body").startswith("This address is incomplete or out of date.")


def test_a_trainer_on_another_host_is_steered_through_the_folder(
    page, tmp_path, child, monkeypatch
):
    run, state = tmp_path / "run", page.locator("#runs .state")
    trainer = child(on_another_host, run, steps=10**6, delay=0.1)
    trainer.until_step(run, 3)
    folder = Folder(run)
    assert json.loads(folder.status.read_text())["host"] == "another-host"
    assert not lock.is_held(folder)
    with serving(run) as server:
        page.goto(server.url)
        expect(state).to_have_text("running")
        page.get_by_label("New value").fill("0.002")
        page.keyboard.press("Enter")
        expect(page.locator("#answer.done")).to_be_visible()
        trainer.until(lambda: rows(run)[-1]["lr"] == 0.002)

        trainer.kill_group()
        assert cli("status", run, "--json").json["state"] == "running"  # only silence tells
        monkeypatch.setattr("steadyrun.control.status._SILENT_SECONDS", 1)
        expect(state).to_have_text("dead")
        expect(page.get_by_role("button", name="Pause")).to_be_disabled()

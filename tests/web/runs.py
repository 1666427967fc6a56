"""Run folders made without training, and a server to show them."""

import contextlib
import threading
from dataclasses import asdict

from steadyrun.control import status
from steadyrun.control.commands import Command
from steadyrun.control.journal import Journal
from steadyrun.store import metrics
from steadyrun.store.folder import Folder, new_id
from steadyrun.web.server import Server
from steadyrun.web.view import open_runs

MARKUP = "</script><script>window.attacked = 1</script><img src=x onerror='attacked = 1'><!--"


def make_run(path, losses=(3.0, 2.0, 1.0), *, notes="", state="finished", **published):
    path.mkdir(parents=True)
    folder = Folder(path)
    folder.describe({})
    folder.write_settings({"lr": 0.01, "steps": len(losses)})
    Journal(folder).append("start", 0, program="steadyrun", notes=notes)
    write_rows(folder, ({"step": step, "loss": loss} for step, loss in enumerate(losses, 1)))
    current = {"step": len(losses), "steps": len(losses), **published}
    status.publish(folder, status.Status(state=state, **current))
    return folder


def write_rows(folder, rows):
    folder.metrics.write_bytes(b"".join(map(metrics.encode, rows)))


def write_sample(folder, step, text):
    path = folder.path / "samples" / f"step-{step:08}.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(metrics.encode({"step": step, "prompt": "", "text": text, "copied": None}))
    return path


def journal_set(folder, step, **values):
    command = Command("set", values=values, id=new_id())
    Journal(folder).append("command", step, **asdict(command), lasting=True)


@contextlib.contextmanager
def serving(*runs):
    with Server(open_runs([str(run) for run in runs])) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

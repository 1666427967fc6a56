"""Run folders made without training, and a server to show them."""

import contextlib
import threading
from dataclasses import asdict

import steadyrun as sr
from steadyrun.control import status
from steadyrun.control.commands import Command
from steadyrun.control.journal import Journal
from steadyrun.store import metrics
from steadyrun.store.folder import Folder, new_id
from steadyrun.web.server import Server
from steadyrun.web.view import open_runs
from tests.support import wait_until

MARKUP = "</script><script>window.attacked = 1</script><img src=x onerror='attacked = 1'><!--"


def make_run(
    path, losses=(3.0, 2.0, 1.0), *, notes="", state="finished", settings=None, **published
):
    path.mkdir(parents=True, exist_ok=True)
    folder = Folder(path)
    folder.describe({})
    folder.write_settings({"lr": 0.01, "steps": len(losses), **(settings or {})})
    Journal(folder).append("start", 0, program="steadyrun", notes=notes)
    write_rows(folder, ({"step": step, "loss": loss} for step, loss in enumerate(losses, 1)))
    current = {"step": len(losses), "steps": len(losses), **published}
    status.publish(folder, status.Status(state=state, **current))
    return folder


def write_rows(folder, rows):
    folder.metrics.write_bytes(b"".join(map(metrics.encode, rows)))


def write_sample(folder, step, text, **more):
    path = folder.path / "samples" / f"step-{step:08}.jsonl"
    path.parent.mkdir(exist_ok=True)
    record = {"step": step, "prompt": "", "text": text, "copied": None, **more}
    path.write_bytes(metrics.encode(record))
    return path


def journal_set(folder, step, **values):
    command = Command("set", values=values, id=new_id())
    Journal(folder).append("command", step, **asdict(command), lasting=True)


@contextlib.contextmanager
def training(path, **options):
    """A toy run in a thread, paused at step 0. It has the command `sample PROMPT`."""
    from tests import toy

    def sample(run, prompt: str = ""):
        write_sample(Folder(path), run.step, prompt)
        return prompt

    def pause_at_start(run, event):
        if isinstance(event, sr.events.Start):
            run.send("pause")

    hooks = {"pause": pause_at_start, "profile": sr.Profile()}
    usual = {"steps": 10**6, "evals": toy.val(), "eval_every": 10, "hooks": hooks}
    run = toy.run(path, **usual | options)
    run.command(sample, lasting=False)
    thread = threading.Thread(target=run.fit, daemon=True)
    thread.start()
    try:
        wait_until(lambda: (path / "status.json").exists() and sr.status(path).state == "paused")
        yield path
    finally:
        if thread.is_alive():
            sr.send(path, "stop")
        thread.join()


def train_to(run, step):
    """Let a paused run go on, and pause it again at `step`."""
    sr.send(run, "pause", at=step)
    sr.send(run, "continue")
    wait_until(lambda: (now := sr.status(run)).step == step and now.state == "paused")


@contextlib.contextmanager
def serving(*runs, port=0):
    with Server(open_runs(Folder(str(run)) for run in runs), port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

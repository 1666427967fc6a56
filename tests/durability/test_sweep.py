"""For every file operation of a short run in turn: crash there, cut the power there, fail it.

The run has evaluations, best weights, an average, a command from outside, rotation, and a resume
that sets later rows and best weights aside. Nothing is buffered above `os`, so the folder as it is
before an operation is exactly what a kill there leaves: one recorded run gives every such folder.
"""

import contextlib
import errno
import itertools
import random
import shutil
from dataclasses import dataclass

import pytest
import torch

import steadyrun as sr
from steadyrun.base import files
from steadyrun.control import watcher
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Inbox
from steadyrun.store.folder import Folder
from tests import toy
from tests.durability import disk
from tests.support import cli, curve, journal, saved_bytes, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SETTINGS = {"steps": 5, "batch_size": 4, "save_every": 2, "eval_every": 3, "keep": 1, "ema": 0.9}
ABOUT = sr.About(assets={"vocabulary.txt": b"a b c"})
SOURCE = toy.Augmented(7)
DATA = torch.utils.data.TensorDataset(SOURCE.x, SOURCE.y)  # the quickest kind to read


@dataclass
class Script:
    """Runs the command, and sends it a new rate until that has been acknowledged."""

    acknowledged: bool = False
    saved: int = 0  # the newest step that the run has said is on the disk
    resumed: int | None = None
    sending: bool = False

    def __call__(self, run, event):
        self.saved = (run._trainer.session.checkpointer.last or {"step": 0})["step"]
        self.acknowledged |= isinstance(event, sr.events.Commanded)
        if isinstance(event, sr.events.Start):
            self.resumed = event.step
            if not self.acknowledged:
                self.sending = True
                Inbox(Folder(run.folder)).post(Command("set", values={"lr": 0.02}, at=3))
                self.sending = False
                wait_until(lambda: run._trainer.session.watcher.arrived)

    def fit(self, root, crash_at=None):
        options = {"tasks": sr.Task(DATA, toy.loss), "evals": {"val": DATA}, "about": ABOUT}
        run = toy.run(root / "runs/run", hooks={"": self}, crash_at=crash_at, **options, **SETTINGS)
        try:
            run.fit()
        except toy.Crash:
            assert crash_at

    def play(self, root):
        self.fit(root, crash_at=4)
        self.fit(root)


def outcome(root):
    run = root / "runs/run"
    best = sr.load_weights(run, which="best")
    assert not journal(run, "damage")
    assert sr.read_assets(run) == ABOUT.assets
    assert sr.status(run).state == "finished"
    return saved_bytes(run), curve(run), best.step, {k: v.tolist() for k, v in best.tensors.items()}


@pytest.fixture(autouse=True, scope="module")
def quick_inbox():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watcher, "_POLL_SECONDS", 0.005)
        yield


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    Script().fit(root := tmp_path_factory.mktemp("uninterrupted"))
    assert [row["lr"] for row in curve(root / "runs/run")[1:]] == [0.01] * 3 + [0.02] * 2
    return outcome(root)


def mixed(seed):
    """Each name and each file may or may not have reached the disk, and a file's end in part."""
    draw = random.Random(seed)

    def content(synced, now):
        cut = draw.randint(len(synced), len(now)) if now.startswith(synced) else len(now)
        return draw.choice([synced, now, now[:cut], now[:cut].ljust(len(now), b"\0")])

    return lambda *both: draw.choice(both), content


def as_synced(synced, now):
    return synced


def as_now(synced, now):
    return now


ENDS = {
    "a crash": (as_now, as_now),
    "a power cut": (as_synced, as_synced),
    "a power cut that keeps names alone": (as_now, as_synced),
    "a power cut that keeps things at random": mixed(0),
}


@pytest.mark.parametrize("end", ENDS)
def test_the_run_ends_identical_after_this_at_every_operation(tmp_path, expected, end):
    sweep(tmp_path / "disk", expected, end)


def test_the_sweep_notices_a_missing_sync(tmp_path, expected, monkeypatch):
    def forgetful(path, real=files.sync):
        if path.name != "metrics.jsonl":
            real(path)

    monkeypatch.setattr(files, "sync", forgetful)
    with pytest.raises(AssertionError) as failure:
        sweep(tmp_path / "disk", expected, "a power cut")
    assert failure.value.__notes__[0].startswith("At Operation")


def sweep(root, expected, end):
    root.mkdir()
    script, recorder, images = Script(), disk.Recorder(root), {}

    def observe(operation):
        images[recorder.image(*ENDS[end])] = operation, script.acknowledged, script.saved

    with recorder.recording(observe):
        script.play(root)
    assert outcome(root) == expected
    assert (root / "runs/run/aside/later").is_dir()
    assert len(images) > 25

    for image, (operation, acknowledged, saved) in images.items():
        shutil.rmtree(root)
        disk.restore(image, root)
        with blaming(operation), disk.before(root, bool):
            (again := Script(acknowledged)).fit(root)
            assert again.resumed >= saved
            assert outcome(root) == expected
            assert {path.parent.name for path in root.rglob(f"{files.TEMPORARY}*")} <= {"inbox"}
    print(f"{len(images)} folders")


def operations(root, names):
    """Those of one run, but for the polling of the inbox, which is not the same in any two."""
    script, seen = Script(), []
    root.mkdir()
    with disk.before(root, lambda operation: script.sending or seen.append(operation)):
        script.play(root)
    polls = {op for op in seen if op.name in disk.READS and "inbox" in op.path and op.number > 1}
    return [op for op in seen if op.name in names and op not in polls]


@pytest.mark.parametrize("outage", [1, 4])
def test_the_run_goes_on_and_ends_identical_when_any_write_fails(tmp_path, expected, outage):
    """With an outage of 4, so do the next three writes: the clean-up and the retry among them."""
    root, met = tmp_path / "disk", 0
    targets = operations(root, disk.WRITES)[:: 1 if outage == 1 else 7]
    for target in targets:
        met += bool(fail_at(root, target, disk.WRITES, outage, errno.ENOSPC, Script.play))
        with blaming(target):
            assert outcome(root) == expected
    assert met > 0.9 * len(targets) > 30
    print(f"{met} of {len(targets)} operations")


def test_a_read_that_fails_costs_nothing(tmp_path, expected):
    def play(script, root):
        try:
            script.play(root)
        except (OSError, sr.Error):  # a start may give up, but only before it has trained
            assert not journal(root / "runs/run", "end")
            script.fit(root)

    root, met = tmp_path / "disk", 0
    for target in (targets := operations(root, disk.READS)):
        met += bool(fail_at(root, target, disk.READS, 1, errno.EIO, play))
        with blaming(target):
            assert outcome(root) == expected
    assert met > 0.9 * len(targets) > 30
    cli("checkpoints", root / "runs/run", "--verify")
    print(f"{met} of {len(targets)} operations")


def fail_at(root, target, names, outage, code, play):
    shutil.rmtree(root)
    root.mkdir()
    script, left = Script(), iter(())

    def when(operation):
        nonlocal left
        if operation == target:
            left = itertools.repeat(True, outage)
        return operation.name in names and not script.sending and next(left, False)

    with blaming(target), disk.failing(root, when, code) as failed:
        play(script, root)
    return failed


@contextlib.contextmanager
def blaming(operation):
    try:
        yield
    except Exception as error:
        error.add_note(f"At {operation}")
        raise

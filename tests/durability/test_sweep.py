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
import time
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
CRASHES = (4, None)  # the step at which each of the two starts ends in a crash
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
        for crash_at in CRASHES:
            self.fit(root, crash_at)


def outcome(root):
    run = root / "runs/run"
    best = sr.load_weights(run, which="best")
    assert not journal(run, "damage")
    assert sr.read_assets(run) == ABOUT.assets
    assert sr.status(run).state == "finished"
    return saved_bytes(run), curve(run), best.step, {k: v.tolist() for k, v in best.tensors.items()}


@pytest.fixture(autouse=True, scope="module")
def short_waits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watcher, "_SHORTEST_PAUSE", 0.005)
        patch.setattr(watcher, "_LONGEST_PAUSE", 0.005)
        patch.setattr(files, "pause", lambda seconds: time.sleep(0.002))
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


def test_the_run_ends_identical_after_each_of_these_at_every_operation(tmp_path, expected):
    sweep(tmp_path / "disk", expected, *ENDS)


def test_the_sweep_notices_a_missing_sync(tmp_path, expected, monkeypatch):
    def forgetful(path, real=files.sync):
        if path.name != "metrics.jsonl":
            real(path)

    monkeypatch.setattr(files, "sync", forgetful)
    with pytest.raises(AssertionError) as failure:
        sweep(tmp_path / "disk", expected, "a power cut")
    assert failure.value.__notes__[0].startswith("At Operation")


def sweep(root, expected, *ends):
    """Different ends often leave the same folder, which is tried once."""
    root.mkdir()
    script, recorder, images = Script(), disk.Recorder(root), {}

    def observe(operation):
        for end in ends:
            image = recorder.image(*ENDS[end])
            images[image] = f"{operation}, by {end}", script.acknowledged, script.saved

    with recorder.recording(observe):
        script.play(root)
    assert outcome(root) == expected
    assert (root / "runs/run/aside/later").is_dir()
    assert len(images) > 25 * len(ends)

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
    """Those of each start, but for the polling of the inbox, which is not the same in any two."""
    script, starts = Script(), []
    root.mkdir()
    for crash_at in CRASHES:
        starts.append([])
        with disk.before(root, lambda operation: script.sending or starts[-1].append(operation)):
            script.fit(root, crash_at)

    def is_poll(op):
        return op.name in disk.READS and "inbox" in op.path and op.number > 1

    return [[op for op in seen if op.name in names and not is_poll(op)] for seen in starts]


@pytest.mark.parametrize(("outage", "stride"), [(1, 1), (4, 7)])
def test_the_run_goes_on_and_ends_identical_when_any_write_fails(
    tmp_path, expected, outage, stride
):
    """With an outage of 4, so do the next three writes: the clean-up and the retry among them."""
    fail_each(tmp_path / "disk", expected, disk.WRITES, errno.ENOSPC, Script.fit, outage, stride)


def test_a_read_that_fails_costs_nothing(tmp_path, expected):
    def fit(script, root, crash_at):
        try:
            script.fit(root, crash_at)
        except (OSError, sr.Error):  # a start may give up, but only before it has trained
            assert not journal(root / "runs/run", "end")
            script.fit(root, crash_at)

    fail_each(root := tmp_path / "disk", expected, disk.READS, errno.EIO, fit)
    cli("checkpoints", root / "runs/run", "--verify")


def fail_each(root, expected, names, code, fit, outage=1, stride=1):
    """Each run tries one operation of its first start, and one of its second."""
    starts, met = [seen[::stride] for seen in operations(root, names)], 0
    for targets in itertools.zip_longest(*starts):
        shutil.rmtree(root)
        root.mkdir()
        script = Script()
        with blaming(targets):
            for crash_at, target in zip(CRASHES, targets, strict=True):
                with disk.failing(root, outage_from(target, outage, names, script), code) as failed:
                    fit(script, root, crash_at)
                met += bool(failed)
            assert outcome(root) == expected
    assert met > 0.9 * sum(map(len, starts)) > 30
    print(f"{met} of {[len(targets) for targets in starts]} operations")


def outage_from(target, length, names, script):
    left = iter(())

    def when(operation):
        nonlocal left
        if operation == target:
            left = itertools.repeat(True, length)
        return operation.name in names and not script.sending and next(left, False)

    return when


@contextlib.contextmanager
def blaming(operation):
    try:
        yield
    except Exception as error:
        error.add_note(f"At {operation}")
        raise

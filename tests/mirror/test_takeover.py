"""Only the latest start may write, and only a folder that is not behind may start."""

import itertools
import shutil
import signal

import pytest

import steadyrun as sr
from steadyrun.hooks.mirror import generation
from steadyrun.hooks.mirror.address import Address
from steadyrun.hooks.mirror.contents import Copy
from steadyrun.hooks.mirror.record import Record
from steadyrun.hooks.mirror.store import connect
from tests import toy
from tests.durability import disk
from tests.mirror.runs import await_save, held, mirrored, steps, stop_at
from tests.support import assert_identical, journal

pytestmark = pytest.mark.long


def frozen_at_step_7(root):
    def freeze(run):
        await_save(run, root / "copy")
        (root / "frozen").touch()
        signal.raise_signal(signal.SIGSTOP)

    mirrored(root / "a", root / "copy", steps="forever", hooks={"f": toy.on_step(7, freeze)}).fit()


@pytest.mark.slow
def test_a_trainer_that_thaws_after_another_has_finished_learns_so_and_changes_nothing(
    tmp_path, child
):
    first = child(frozen_at_step_7, tmp_path)
    first.until((tmp_path / "frozen").exists)
    mirrored(tmp_path / "b", tmp_path / "copy", steps="forever", hooks=stop_at(20)).fit()
    before = disk.contents(tmp_path / "copy")
    first.send(signal.SIGCONT)
    assert "This trainer was replaced" in first.finish(1)
    assert disk.contents(tmp_path / "copy") == before
    assert_identical(tmp_path / "b", tmp_path / "copy")


def test_a_start_that_is_refused_does_not_replace_the_trainer(tmp_path):
    def mistake(run):
        await_save(run, tmp_path / "copy")
        with pytest.raises(sr.BadInput, match="holds another run"):
            mirrored(tmp_path / "b", tmp_path / "copy", seed=1).fit()

    mirrored(tmp_path / "a", tmp_path / "copy", hooks={"m": toy.on_step(7, mistake)}).fit()
    assert_identical(tmp_path / "a", tmp_path / "copy")


def test_a_folder_that_was_only_fetched_follows_the_run(tmp_path):
    mirrored(tmp_path / "a", tmp_path / "copy", hooks=stop_at(4)).fit()
    sr.Mirror(tmp_path / "copy").fetch(tmp_path / "b")
    mirrored(tmp_path / "a", tmp_path / "copy", hooks=stop_at(8)).fit()
    mirrored(tmp_path / "b", tmp_path / "copy").fit()
    assert [entry["step"] for entry in journal(tmp_path / "b", "start")] == [0, 4, 8]
    toy.run(tmp_path / "whole", steps=12).fit()
    assert_identical(tmp_path / "b", tmp_path / "whole")


@pytest.fixture(params=["drive", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def places(request, tmp_path):
    """The URLs of new mirrors."""
    if request.param == "s3":
        root = f"s3://{request.getfixturevalue('bucket')[1]}"
    else:
        root = str(tmp_path) if request.param == "drive" else f"memory://{tmp_path.name}"
        connect(Address(root, {}))._fs.makedirs(root, exist_ok=True)
    return (f"{root}/{number}" for number in itertools.count())


class Freezing:
    """A store on which `action` happens just before its call number `at`."""

    def __init__(self, store, at, action):
        self.calls = 0
        for name in ("list", "create", "move", "delete", "make_folder", "append"):
            if hasattr(store, name):
                setattr(store, name, self._wrap(getattr(store, name), at, action))

    def _wrap(self, real, at, action):
        def call(*args):
            self.calls += 1
            if self.calls == at:
                action()
            return real(*args)

        return call


MANIFEST = "checkpoints/step-00000003.json"
CHANGES = {
    "put": lambda writer: writer.put("journal.jsonl", [b"late"]),
    "append": lambda writer: writer.append("journal.jsonl", b"late"),
    "remove": lambda writer: writer.remove(MANIFEST),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_is_frozen_at_any_point_does_not_harm_the_next_generation(
    tmp_path, places, change
):
    toy.run(tmp_path / "run", steps=3).fit()
    content = (tmp_path / "run" / MANIFEST).read_bytes()

    def fill(store, text):
        writer = generation.Generation(store)
        writer.put("journal.jsonl", [text])
        writer.put(MANIFEST, [content])
        return writer

    for at, url in enumerate(places, 1):
        stores = [connect(Address(url, {"skip_instance_cache": False})) for _ in range(2)]
        old = fill(stores[0], b"old")
        freezing = Freezing(stores[0], at, lambda store=stores[1]: fill(store, b"new"))
        try:
            CHANGES[change](old)
        except (generation.Replaced, FileNotFoundError):
            assert freezing.calls >= at
        if freezing.calls < at:
            break
        (copy := Copy(stores[1], Record())).survey()
        assert (copy.read("journal.jsonl"), [m.step for m in copy.states()]) == (b"new", [3]), at
        with pytest.raises(generation.Replaced):
            old.check()
    assert at > 2 or change == "append"


@pytest.fixture
def old_copy(tmp_path):
    """The folder `old` is the run at step 4, after a rewind. The mirror has gone on to 12."""
    (tmp_path / "drive").mkdir()
    run, copy, once = tmp_path / "run", tmp_path / "drive/copy", iter([True])
    rewind = toy.on_step(2, lambda run: next(once, False) and run.send("rewind", 0))
    mirrored(run, copy, hooks={"rewind": rewind, **stop_at(4)}).fit()
    shutil.copytree(run, tmp_path / "old")
    mirrored(run, copy).fit()
    assert journal(run, "rewind")
    return tmp_path / "old"


@pytest.mark.parametrize("journal_too", [False, True])
@pytest.mark.parametrize("mounted", ["at once", "late"])
def test_an_old_copy_of_a_rewound_run_is_refused(tmp_path, old_copy, mounted, journal_too, capsys):
    copy = tmp_path / "drive/copy"
    if journal_too:  # so that only its checkpoints tell that the mirror is ahead
        shutil.copy(old_copy / "journal.jsonl", copy)
    before = disk.contents(copy)
    if mounted == "late":
        (tmp_path / "drive").rename(away := tmp_path / "away")
        mount = toy.on_step(14, lambda run: away.rename(tmp_path / "drive"))
        mirrored(old_copy, copy, steps=15, hooks={"mount": mount}).fit()
        assert "old copy" in capsys.readouterr().err
    with pytest.raises(sr.BadInput, match="old copy"):
        mirrored(old_copy, copy, steps=15).fit()
    assert disk.contents(copy) == before


def test_a_drive_that_is_mounted_late_keeps_the_other_run_that_it_holds(tmp_path, old_copy, capsys):
    toy.run(tmp_path / "other", steps=2).fit()
    before = disk.contents(tmp_path / "drive")
    (tmp_path / "drive").rename(away := tmp_path / "away")
    mount = toy.on_step(4, lambda run: away.rename(tmp_path / "drive"))
    mirrored(tmp_path / "other", tmp_path / "drive/copy", hooks={"mount": mount}).fit()
    assert "holds another run" in capsys.readouterr().err
    assert disk.contents(tmp_path / "drive") == before


def test_one_mirror_object_does_not_serve_two_runs(tmp_path):
    hook = sr.Mirror(tmp_path / "copy")
    toy.run(tmp_path / "second", steps=2).fit()
    mirrored(tmp_path / "first", hook, hooks=stop_at(6)).fit()
    before = disk.contents(tmp_path / "copy")
    with pytest.raises(sr.BadInput, match="holds another run"):
        mirrored(tmp_path / "second", hook).fit()
    assert disk.contents(tmp_path / "copy") == before
    mirrored(tmp_path / "first", hook).fit()
    assert steps(tmp_path / "copy") == [0, 12]


def test_a_false_start_is_replaced_in_the_mirror_too(tmp_path):
    with pytest.raises(ZeroDivisionError):
        tasks = sr.Task(toy.Augmented(), lambda m, b: toy.loss(m, b) + 1 // (not m.training))
        options = {"model": toy.model(batch_norm=True), "tasks": tasks, "evals": toy.val()}
        mirrored(tmp_path / "run", tmp_path / "copy", **options).fit()
    assert steps(tmp_path / "copy") == [0]
    mirrored(tmp_path / "run", tmp_path / "copy").fit()
    assert_identical(tmp_path / "run", tmp_path / "copy")
    assert journal(tmp_path / "run") == journal(tmp_path / "copy")


@pytest.mark.parametrize("side", ["run", "copy"])
def test_a_folder_with_the_users_own_run_json_is_left_alone(tmp_path, side):
    mirrored(tmp_path / "first", tmp_path / "copy", steps=2).fit()
    (mine := tmp_path / "mine").mkdir()
    for name in ("run.json", "settings.toml", "metrics.jsonl"):
        (mine / name).write_text('{"launcher": "steadyrun"}')
    before = disk.contents(mine)
    run, url = (mine, tmp_path / "copy") if side == "run" else (tmp_path / "first", mine)
    with pytest.raises(sr.BadInput, match="not a run"):
        sr.Mirror(url).fetch(run if side == "run" else tmp_path / "new")
    with pytest.raises(sr.BadInput, match="not a run"):
        mirrored(run, url).fit()
    assert disk.contents(mine) == before
    assert not (tmp_path / "new").exists()


def test_the_users_files_in_a_mirror_stay_there(tmp_path):
    mirrored(tmp_path / "run", copy := tmp_path / "copy", hooks=stop_at(4)).fit()
    mine = ["notes.txt", "checkpoints/mine.pt", "checkpoints/.partial-notes", "assets/logo.svg"]
    mine += ["checkpoints/step-5.json", "samples/drafts/poem.txt"]
    for name in mine:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(name)
    shutil.rmtree(tmp_path / "run")
    mirrored(tmp_path / "run", copy).fit()
    assert [held(copy)[name].decode() for name in mine] == mine

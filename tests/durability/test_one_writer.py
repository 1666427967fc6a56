import multiprocessing
import os
import shutil
import signal

import pytest

import steadyrun as sr
from steadyrun.base import files
from steadyrun.control import lock
from steadyrun.store.folder import Folder
from tests import toy
from tests.durability import disk
from tests.durability.processes import train
from tests.support import assert_identical, journal

pytestmark = pytest.mark.slow

SETTINGS = {"steps": 6, "save_every": 4}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    toy.run(folder := tmp_path_factory.mktemp("whole"), **SETTINGS).fit()
    return folder


@pytest.fixture
def held(tmp_path, child):
    """A trainer in tmp_path/run that waits after step 2."""
    process = child(train, tmp_path / "run", hold_at=2, **SETTINGS)
    process.until((tmp_path / "held").exists)
    return process


def test_a_second_trainer_is_refused_and_the_first_is_unharmed(tmp_path, held, whole):
    (link := tmp_path / "link").symlink_to(run := tmp_path / "run")
    with pytest.raises(sr.BadInput, match="Another trainer"):
        toy.run(link, **SETTINGS).fit()
    (tmp_path / "go").touch()
    held.finish(0)
    assert len(journal(run, "start")) == 1
    assert_identical(run, whole)


def dying_with_workers(folder):
    def die(run):
        workers = multiprocessing.active_children()
        for worker in workers:  # so that they cannot notice, and leave
            os.kill(worker.pid, signal.SIGSTOP)
        print(*(worker.pid for worker in workers), flush=True)
        signal.raise_signal(signal.SIGKILL)

    toy.run(folder, loader_workers=2, hooks={"die": toy.on_step(5, die)}, **SETTINGS).fit()


def test_a_dead_trainer_and_its_orphaned_workers_are_no_obstacle(tmp_path, child, whole):
    output = child(dying_with_workers, run := tmp_path / "run").finish(-signal.SIGKILL)
    orphans = [int(word) for word in output.splitlines()[-1].split()]
    assert len(orphans) == 2
    assert sr.status(run).state == "dead"
    toy.run(run, **SETTINGS).fit()
    for pid in orphans:
        os.kill(pid, 0)  # still there
    assert_identical(run, whole)


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda run: run.rename(run.with_name("old"))])
def test_a_trainer_whose_folder_is_now_anothers_writes_nothing_there(tmp_path, held, remove):
    held.freeze()
    remove(run := tmp_path / "run")
    toy.run(run, steps=3, seed=7).fit()
    before = disk.contents(run)
    (tmp_path / "go").touch()
    held.thaw()
    assert "was deleted or replaced" in held.finish(1)
    assert disk.contents(run) == before


def test_a_trainer_whose_folder_is_deleted_stops_and_does_not_make_it_again(tmp_path, held):
    held.freeze()
    shutil.rmtree(run := tmp_path / "run")
    (tmp_path / "go").touch()
    held.thaw()
    assert "was deleted or replaced" in held.finish(1)
    assert not run.exists()


def test_a_drive_that_goes_and_is_mounted_again_is_waited_for(tmp_path, held, whole):
    (run := tmp_path / "run").rename(away := tmp_path / "away")
    (tmp_path / "go").touch()
    held.until(lambda: "retrying" in held.output)
    assert not run.exists()
    shutil.copytree(away, tmp_path / "back").rename(run)  # every file has a new inode
    assert "The disk is back" in held.finish(0)
    assert_identical(run, whole)


@pytest.mark.parametrize("name", [".lock", "tensorboard", "checkpoints"])
def test_deleting_a_part_of_a_live_run_does_not_stop_it(tmp_path, whole, name):
    def delete(run):
        (shutil.rmtree if (path := tmp_path / name).is_dir() else os.unlink)(path)

    locked = []
    look = toy.on_step(4, lambda run: locked.append(lock.is_held(Folder(tmp_path))))
    toy.run(tmp_path, hooks={"delete": toy.on_step(2, delete), "look": look}, **SETTINGS).fit()
    assert locked == [True]
    assert_identical(tmp_path, whole)


def hasty(folder):
    files._LAST_CHANCE_SECONDS = 0.1
    train(folder, hold_at=2, **SETTINGS)


@pytest.mark.parametrize("trouble", ["the run's folder is gone", "Is a directory"])
def test_a_signal_ends_a_trainer_whose_write_can_never_succeed(tmp_path, child, whole, trouble):
    process = child(hasty, run := tmp_path / "run")
    process.until((tmp_path / "held").exists)
    process.until((run / "checkpoints/step-00000000.json").exists)
    if trouble == "Is a directory":
        (obstacle := run / "checkpoints/step-00000004.json").mkdir()
    else:
        run = run.rename(tmp_path / "moved")
    (tmp_path / "go").touch()
    process.until(lambda: "retrying" in process.output)
    process.send(signal.SIGTERM)
    assert f"{trouble}. A signal has asked the trainer to stop" in process.finish(1)
    if trouble == "Is a directory":
        obstacle.rmdir()
    toy.run(run, **SETTINGS).fit()
    assert_identical(run, whole)

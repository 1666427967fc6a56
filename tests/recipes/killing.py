"""Kill a recipe's run on its way, and compare its end with that of a run left alone."""

from steadyrun.control import lock
from steadyrun.store.folder import Folder
from tests import support


def assert_survives_a_kill(spawn, folder, train, ranks, before_resume=lambda: None):
    """`train` is a command without --run, whose steps last well beyond the twentieth."""
    whole, killed = folder / "whole", folder / "killed"
    command = (*train, "--nproc", ranks, "--threads", 1, "--save-every", 7, "--log-every", 1)

    def finish(run):
        if ranks == 1:
            return support.cli(*command, "--run", run).err
        return spawn("-m", "steadyrun", *command, "--run", run).finish()

    finish(whole)
    process = spawn("-m", "steadyrun", *command, "--run", killed)
    process.until(lambda: len(support.rows(killed)) > 20 and _saves(killed) > 1)
    process.kill_group()
    support.wait_until(lambda: not lock.is_held(Folder(killed)))
    assert len(support.rows(killed)) < len(support.rows(whole))
    before_resume()
    assert "Resuming" in finish(killed)
    support.assert_identical(whole, killed)


def _saves(run):
    return len(list(Folder(run).checkpoints.glob("*.json")))

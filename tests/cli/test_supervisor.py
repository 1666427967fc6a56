"""--nproc, --restarts and --hang-timeout.

Most tests supervise a stand-in without torch, which speaks through the real heartbeat.
"""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from tests import support
from tests.ranks.hosts import children
from tests.recipes import killing

pytestmark = pytest.mark.slow

SUPERVISOR = """
import sys
from steadyrun.cli import supervisor
from steadyrun.recipes.launch.choices import Launch
supervisor._STRAGGLER_SECONDS = 1
supervisor._PROGRAM = [sys.executable, "-c", {worker!r}]
sys.exit(supervisor.supervise([], Launch(**{launch!r}), since=1.0))
"""
WORKER = """
import os, pathlib, signal, subprocess, sys, threading, time
from steadyrun.base import files, heartbeat
heartbeat.attach()
rank = int(os.environ.get("RANK", 0))
with open("starts", "a") as starts:
    print(os.getpid(), file=starts)
first = len(pathlib.Path("starts").read_text().split()) == 1
"""


@pytest.fixture
def supervise(spawn, tmp_path):
    def start(body, **launch):
        worker = WORKER + textwrap.dedent(body)
        return spawn("-c", SUPERVISOR.format(worker=worker, launch=launch), cwd=tmp_path)

    return start


@pytest.fixture
def started(tmp_path):
    """The ids of the workers so far."""
    path = tmp_path / "starts"
    return lambda: [int(pid) for pid in path.read_text().split()] if path.exists() else []


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


def test_a_dead_trainer_is_restarted_as_often_as_allowed(supervise, started):
    output = supervise("os.kill(os.getpid(), 9)", restarts=2).finish(1)
    assert len(started()) == 3
    assert output.count("died with signal 9") == 3
    assert output.count("Starting it again") == 2


@pytest.mark.parametrize(("own", "shown"), [(0, 0), (2, 2), (3, 1), (75, 75), (143, 143)])
def test_an_end_on_purpose_is_not_restarted(supervise, started, own, shown):
    supervise(f"sys.exit({own})", restarts=2).finish(shown)
    assert len(started()) == 1


@pytest.mark.parametrize("stuck", ["time.sleep(999)", "os.kill(os.getpid(), signal.SIGSTOP)"])
def test_a_hung_trainer_shows_its_stack_and_is_restarted(supervise, started, stuck):
    body = f"""
    def the_culprit():
        {stuck}
        time.sleep(999)
    def publish():
        while True:
            files.write(pathlib.Path("status"), b"running", durable=False)
            time.sleep(0.1)
    threading.Thread(target=publish, daemon=True).start()
    with heartbeat.watched():
        if first:
            the_culprit()
    """
    output = supervise(body, restarts=1, hang_timeout=1).finish()
    assert "no progress in 1s" in output
    assert "the_culprit" in output
    assert [is_gone(pid) for pid in started()] == [True, True]


def test_preparing_waiting_for_the_disk_and_closing_down_are_no_hangs(supervise):
    body = """
    def write(until=time.time() + 6):
        if time.time() < until:
            raise OSError(28, "No space left on device")
    time.sleep(3)
    with heartbeat.watched():
        files.retry_write(write, "save")
    time.sleep(3)
    """
    assert "The disk is back" in supervise(body, hang_timeout=2).finish()


@pytest.mark.parametrize(("leaving", "shown"), [(143, 143), (2, 2), (1, 1)])
def test_a_rank_that_leaves_before_training_ends_those_that_wait(
    supervise, started, leaving, shown
):
    supervise(f"sys.exit({leaving}) if rank else time.sleep(999)", nproc=2).finish(shown)
    assert all(map(is_gone, started()))


def test_the_last_save_may_outlast_the_other_ranks(supervise, tmp_path):
    body = """
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
    with heartbeat.watched():
        pathlib.Path(f"ready-{rank}").touch()
        while not asked:
            files.pause(0.01)
    time.sleep(0 if rank else 3)
    pathlib.Path(f"saved-{rank}").touch()
    sys.exit(143)
    """
    process = supervise(body, nproc=2, restarts=1)
    process.until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    process.terminate()
    process.finish(143)
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_a_dead_trainers_own_children_are_ended(supervise, tmp_path):
    body = """
    pathlib.Path("loader").write_text(str(subprocess.Popen(["sleep", "999"]).pid))
    os.kill(os.getpid(), 9)
    """
    supervise(body, hang_timeout=99).finish(1)
    support.wait_until(lambda: is_gone((tmp_path / "loader").read_text()), 30)


def test_no_worker_outlives_a_killed_supervisor(supervise, started):
    process = supervise("time.sleep(999)", nproc=2)
    process.until(lambda: len(started()) == 2)
    if sys.platform == "linux":
        os.kill(started()[0], signal.SIGSTOP)
    process.kill()
    support.wait_until(lambda: all(map(is_gone, started())), 30)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 200)
    return path


def train(text, run, flags):
    tiny = "" if "--model" in flags else "--layers 1 --width 16 --context 16 --model scratch"
    rest = f"{tiny} --batch-size 4 --log-every 1 --sample-tokens 4 {flags}"
    return "train", "lm", text, "--run", run, *rest.split()


def test_a_real_run_outlives_a_pause_a_freeze_and_signals(spawn, text, tmp_path):
    run, flags = tmp_path / "run", "--steps forever --nproc 2 --restarts 1 --hang-timeout 5s"
    process = spawn("-m", "steadyrun", *train(text, run, flags))
    process.until_step(run, 3)
    paused_at = support.cli("send", run, "pause", "--json").json["step"]
    time.sleep(6)
    process.send_signal(signal.SIGUSR1)
    process.until(lambda: (run / "checkpoints" / f"step-{paused_at:08}.json").exists())
    assert "no progress" not in process.output

    workers = children(process.pid)
    os.kill(workers[1], signal.SIGSTOP)
    process.until_step(run, paused_at + 3)
    assert "The stacks of rank 1" in process.output
    assert support.journal(run, "start")[-1]["step"] == paused_at

    workers += children(process.pid)
    os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
    assert "Traceback" not in process.finish(130)
    assert support.saved_bytes(run)[0] == support.rows(run)[-1]["step"]
    assert [is_gone(pid) for pid in workers] == [True] * 4
    assert "same bits" in killing.finish(("replay", run, tmp_path / "again"), ranks=2)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [("--freeze nothing", 2, "matches no"), ("--lr 1e30 --rollbacks 0", 1, "diverged")],
)
def test_bad_input_and_divergence_are_not_restarted(spawn, text, tmp_path, flags, status, cause):
    words = train(text, tmp_path / "run", f"--steps 50 --restarts 2 {flags}")
    output = spawn("-m", "steadyrun", *words).finish(status)
    assert output.count(cause) == 1
    assert "died" not in output


def test_two_ranks_train_a_partly_frozen_model_sharded_and_sample(text, tmp_path):
    support.cli(*train(text, base := tmp_path / "base", "--steps 1"))
    support.cli("export", base, tmp_path / "model")
    flags = (
        f"--model {tmp_path / 'model'} --lora 2 --steps 6 --sample-every 3 --dropout 0 --lr 0.01"
    )
    support.cli(*train(text, one := tmp_path / "one", flags))
    two = tmp_path / "two"
    killing.finish(train(text, two, f"{flags} --nproc 2 --parallel fsdp"), ranks=2)

    for mine, single in zip(support.curve(two), support.curve(one), strict=True):
        assert mine == pytest.approx(single, rel=1e-3)
    samples = [[p.read_text() for p in sorted((run / "samples").iterdir())] for run in (one, two)]
    assert len(samples[0]) == 3
    assert samples[1] == samples[0]
    support.cli("resume", two, "--nproc", 1, "--steps", 7)
    support.cli("export", two, tmp_path / "merged")

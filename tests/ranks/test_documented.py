"""The commands of docs/clusters.md as they are printed, on loopback and with a tiny model."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests import support
from tests.ranks import hosts
from tests.ranks.test_torchrun import LOOPBACK

pytestmark = pytest.mark.slow

TINY = """
model = "scratch"
layers = 1
width = 16
heads = 2
context = 16
batch-size = 8
steps = "forever"
log-every = 1
save-every = 5
eval-every = 10
sample-every = "never"
"""
# Starts two tasks with the variables that SLURM gives them, and returns their highest status.
SRUN = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=2
export SLURM_STEP_NODELIST='127.0.0.[1-2]'
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"; first=$?
wait $!; second=$?
exit $((first > second ? first : second))
"""


@pytest.fixture
def printed(tmp_path, spawn):
    """Start the block that has `word` in it, with this machine's names and sizes put in."""
    (tmp_path / "corpus").write_text("the quick brown fox jumps over a lazy dog\n" * 200)
    (tmp_path / "lm.toml").write_text(TINY)
    (programs := tmp_path / "bin").mkdir()
    for name, text in {"srun": SRUN, "scontrol": '#!/bin/bash\necho scontrol "$@"\n'}.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
    page, started = (support.ROOT / "docs" / "clusters.md").read_text("utf-8"), []

    def start(word, changes, **env):
        [block] = [block for block in re.findall(r"```sh\n(.*?)```", page, re.S) if word in block]
        for old, new in {"/shared": str(tmp_path), **changes}.items():
            assert old in block
            block = block.replace(old, new)
        shell = "import os, sys; os.execvp('bash', ['bash', '-c', sys.argv[1]])"
        started.append(spawn("-c", shell, block, env={"PATH": path, **LOOPBACK, **env}))
        return started[-1]

    yield start
    for process in started:
        hosts.power_off(process)


def test_torchrun_goes_on_without_a_lost_machine_and_ends_as_one_process(tmp_path, printed):
    changes = {"first-host:29400": f"127.0.0.1:{hosts.free_port()}", "per-node 8": "per-node 1"}
    agents = [
        printed(
            "--rdzv-endpoint",
            changes,
            PET_LOCAL_ADDR="127.0.0.1",
            PET_RDZV_CONF=f"is_host={is_host},{hosts.IMPATIENT}",
        )
        for is_host in (1, 0)
    ]
    hosts.lose_one_for_good(*agents, run := tmp_path / "runs" / "lm")
    support.cli("replay", run, tmp_path / "calm")
    support.assert_identical(run, tmp_path / "calm")


def test_the_slurm_script_trains_on_every_task_and_requeues_itself(tmp_path, printed):
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1", "MASTER_PORT": str(hosts.free_port())}
    output = printed("#SBATCH", {"230m": "1s"}, **job).finish()
    assert output.count("Stopped at step") == 1
    assert output.endswith("scontrol requeue 7\n")
    [start] = support.journal(tmp_path / "runs" / "lm", "start")
    assert (start["environment"]["processes"], start["environment"]["parallel"]) == (2, "fsdp")

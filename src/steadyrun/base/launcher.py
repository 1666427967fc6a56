"""This process's place among those that torchrun, srun or our supervisor started."""

import os
import re
from dataclasses import dataclass

from steadyrun.base import heartbeat


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1
    by_srun: bool = False


def place() -> Place:
    """torch's variables come first, since srun may have started torchrun."""
    env = os.environ
    if "RANK" in env or "WORLD_SIZE" in env or (size := _srun_tasks()) == 1:
        return Place(
            int(env.get("RANK", 0)),
            int(env.get("WORLD_SIZE", 1)),
            int(env.get("LOCAL_RANK", 0)),
            int(env.get("LOCAL_WORLD_SIZE", 1)),
        )
    rank, local_rank = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0))
    return Place(rank, size, local_rank, _srun_tasks_here(size), by_srun=True)


def is_launched() -> bool:
    return "RANK" in os.environ or place().by_srun


def meeting_place() -> str:
    """Where the ranks find each other, as a URL for `torch.distributed`."""
    env = os.environ
    if heartbeat.MEETING_PLACE in env or not place().by_srun:
        return env.get(heartbeat.MEETING_PLACE, "env://")
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "localhost")
    # Jobs and their steps may share a machine, so each gets a port of its own.
    port = 20_000 + (101 * int(env.get("SLURM_JOB_ID", 0)) + int(env["SLURM_STEP_ID"])) % 9_000
    return f"tcp://{env.get('MASTER_ADDR') or _first_host(nodes)}:{env.get('MASTER_PORT') or port}"


def _srun_tasks() -> int:
    """A batch script and an interactive shell see the job's tasks too, and yet run alone."""
    env = os.environ
    if not {"SLURM_STEP_ID", "SLURM_PROCID"} <= env.keys() or "SLURM_PTY_PORT" in env:
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))


def _srun_tasks_here(size: int) -> int:
    """SLURM writes `4(x2),3` for two machines with four tasks and one with three."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in listed for _ in range(int(times or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", 0))] if counts else size


def _first_host(nodes: str) -> str:
    """`gpu03` of `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]

"""How many CPU threads a process computes with. Sums round differently with another number."""

import contextlib
import math
import os
from pathlib import Path

import torch

from steadyrun.base import launcher

_CPUS = Path("/sys/devices/system/cpu")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usual_threads(parallel: str) -> int:
    """This process's share of the cores that it was given."""
    if parallel == "ordered":
        return 1  # a share would depend on the number of ranks
    env, place = os.environ, launcher.place()
    set_by_torchrun = (
        "TORCHELASTIC_RUN_ID" in env and place.local_size > 1 and env.get("OMP_NUM_THREADS") == "1"
    )
    if "OMP_NUM_THREADS" in env and not set_by_torchrun:
        return torch.get_num_threads()
    cores = _cores() if set_by_torchrun else min(_cores(), torch.get_num_threads())
    granted = int(env.get("SLURM_CPUS_PER_TASK") or 0)
    on_node = int(env.get("SLURM_CPUS_ON_NODE") or cores)
    if place.by_srun:  # the task may already be bound to its own cores
        return max(min(cores, granted or on_node // place.local_size), 1)
    return max(min(cores, granted or on_node) // place.local_size, 1)


def _cores() -> int:
    """The physical cores that this process may run on, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    cores = len(allowed)
    with contextlib.suppress(OSError):
        siblings = (_CPUS / f"cpu{number}/topology/thread_siblings_list" for number in allowed)
        cores = len({path.read_text() for path in siblings})
    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
        quota, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores

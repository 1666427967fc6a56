"""What is read from torchrun and SLURM."""

import os

import pytest
import torch

import steadyrun as sr
from steadyrun.base import launcher
from steadyrun.cli import supervisor
from steadyrun.runtime import threads
from steadyrun.runtime.world import World

JOB = {"SLURM_JOB_ID": 5, "SLURM_NTASKS": 11, "SLURM_PROCID": 0}
TASK = JOB | {
    "SLURM_STEP_ID": 0,
    "SLURM_PROCID": 9,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 2,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[03-05,09],big1",
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": 0, "LOCAL_WORLD_SIZE": 4, "OMP_NUM_THREADS": 1}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return lambda values: [monkeypatch.setenv(name, str(value)) for name, value in values.items()]


def test_a_task_of_srun_knows_its_place(environment):
    environment(TASK)
    assert launcher.place() == launcher.Place(9, 11, 1, 3, by_srun=True)
    assert launcher.meeting_place() == "tcp://rack1-gpu03:20505"


@pytest.mark.parametrize("values", [JOB, TASK | {"SLURM_PTY_PORT": 1}, TASK | {"WORLD_SIZE": 1}])
def test_a_batch_script_a_shell_and_a_sweep_run_alone(environment, values):
    environment(values)
    assert launcher.place() == launcher.Place()


def test_tasks_that_name_different_folders_are_refused(environment, monkeypatch):
    environment(TASK)
    monkeypatch.setattr(World, "gather", lambda world, folder: [folder, "runs/b"])
    with pytest.raises(sr.BadInput, match="WORLD_SIZE=1"):
        World(torch.device("cpu")).check_one_run("runs/a")


@pytest.mark.parametrize(("visible", "extra"), [(3, {}), (1, {"SLURM_GPUS_PER_TASK": 1})])
def test_each_task_takes_its_own_gpu(environment, monkeypatch, visible, extra):
    environment(TASK | extra)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert sr.pick_device("cuda").index == (0 if extra else 1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, 32),
        (JOB | {"SLURM_CPUS_ON_NODE": 6}, 6),
        (TASK | {"SLURM_CPUS_PER_TASK": 5}, 5),
        (TASK | {"SLURM_CPUS_ON_NODE": 12}, 4),
        (TORCHRUN, 8),
        (TASK | TORCHRUN | {"SLURM_CPUS_PER_TASK": 8}, 2),
    ],
)
def test_threads_follow_the_allocation(environment, monkeypatch, values, expected):
    environment(values)
    monkeypatch.setattr(threads, "_cores", lambda: 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: values.get("OMP_NUM_THREADS", 32))
    assert threads.usual_threads("ddp") == expected


@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 3), ("150000 100000", 2)])
def test_cores_are_physical_allowed_and_within_the_quota(tmp_path, monkeypatch, quota, expected):
    for number in range(8):
        (topology := tmp_path / f"cpu{number}" / "topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}")
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(threads, "_CPUS", tmp_path)
    monkeypatch.setattr(threads, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 4}, raising=False)
    assert threads._cores() == expected


def test_torchruns_restarts_do_not_renew_the_time_limit(tmp_path, environment):
    def attempt(number):
        environment({"TORCHELASTIC_ERROR_FILE": tmp_path / f"attempt_{number}/0/error.json"})
        return supervisor.one_time_limit()

    with attempt(0) as first:
        pass
    with pytest.raises(sr.Interrupted), attempt(1) as second:
        raise sr.Interrupted(75)
    assert second == first
    with pytest.raises(sr.Interrupted) as stop, attempt(2):
        pytest.fail("it trains on")
    assert stop.value.code == 75

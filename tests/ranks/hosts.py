"""Two torchrun agents, as on two machines. `scripts/two_hosts.py` gives each its own network."""

import os
import signal
import socket
import subprocess

import steadyrun as sr
from tests import support, toy

SETTINGS = {"steps": 60, "micro_batch_size": 3, "save_every": 5, "eval_every": 10, "ema": 0.9}
# Else the agent that lives never tells one that comes back where the workers meet.
VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
IMPATIENT = "keep_alive_interval=2,keep_alive_max_attempt=5,last_call_timeout=3"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def agent(folder, number, addresses, port, nodes="2", **settings):
    """Arguments for Python. Agent 0 keeps the store, so it is the one that must live."""
    return (
        *(
            "-m",
            "torch.distributed.run",
            f"--nnodes={nodes}",
            "--nproc-per-node=1",
            "--max-restarts=3",
        ),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={addresses[0]}:{port}", "--rdzv-id=toy"),
        f"--rdzv-conf=is_host={int(number == 0)},{IMPATIENT}",
        f"--local-addr={addresses[number]}",
        *script(folder, **settings),
    )


def script(folder, **settings):
    return toy.command(folder, val=True, delay=0.05, **SETTINGS | settings)


def children(pid):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True)
    pairs = (map(int, line.split()) for line in listing.stdout.splitlines())
    return [child for child, parent in pairs if parent == pid]


def power_off(process):
    """Kill an agent and its workers, each of which has a session of its own."""
    workers = children(process.pid) if process.poll() is None else []
    process.kill_group()
    for worker in workers:
        os.kill(worker, signal.SIGKILL)


def lose_one_for_good(first, second, folder):
    """Kill the second agent of an endless run, and have the first finish it alone."""

    def trains_on(processes):
        starts = support.journal(folder, "start")
        if not starts or starts[-1]["environment"]["processes"] != processes:
            return False
        return any(row["step"] > starts[-1]["step"] + 12 for row in support.rows(folder))

    first.until(lambda: trains_on(2))
    sr.send(folder, "set", lr=0.003)
    power_off(second)
    first.until(lambda: trains_on(1))
    sr.send(folder, "set", steps=sr.send(folder, "pause").step + 3)
    sr.send(folder, "continue")
    first.finish()


def lose_one_and_bring_it_back(start, folder):
    """`start(number)` starts an agent. Returns the step that the run resumed from."""
    first, second = start(0), start(1)
    first.until_step(folder, 17)
    power_off(second)
    assert support.rows(folder)[-1]["step"] < SETTINGS["steps"]
    start(1).finish()
    first.finish()
    return support.journal(folder, "start")[-1]["step"]

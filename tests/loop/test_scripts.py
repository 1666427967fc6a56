"""Each script in examples/loops, killed at random, ends with the bits of the plain script."""

import json
import os
import random
import runpy
import signal
import socket
import sys

import pytest

import steadyrun as sr
from tests.loop.scripts import NoLoop, bits, doomed, seed
from tests.support import ROOT, wait_until

pytestmark = pytest.mark.slow

STEPS = {"gan": 96, "recurrent": 96, "dqn": 30, "accumulation": 120, "sam": 78, "ddp": 40}


def play(script, folder, plan, environment):
    os.environ.update(environment)
    seed()
    sr.Loop = doomed(*plan) if plan else NoLoop
    sys.argv = [script, str(folder)]
    names = runpy.run_path(str(ROOT / "examples" / "loops" / f"{script}.py"), run_name="__main__")
    folder.with_suffix(f".{environment.get('RANK')}").write_text(json.dumps(bits(names)))
    os._exit(0)  # freeing DDP after its process group can deadlock


def ranks_of(script):
    if script != "ddp":
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    meeting["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return [{**meeting, "WORLD_SIZE": "2", "RANK": str(rank)} for rank in range(2)]


@pytest.mark.parametrize("script", STEPS)
def test_a_script_killed_at_random_ends_as_it_did_without_a_loop(tmp_path, child, script):
    dice, total, said = random.Random(script), STEPS[script], ""

    def start(name, plan):
        return [child(play, script, tmp_path / name, plan, rank) for rank in ranks_of(script)]

    def outcome(name):
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{name}.*"))]

    for process in start("plain", None):
        process.finish()
    for third in range(3):
        step = dice.randrange(third * total // 3 + 3, (third + 1) * total // 3 - 4)
        children = start("run", (dice.randint(3, 7), step, dice.random() * 0.01))
        wait_until(lambda: not any(process.alive for process in children))  # noqa: B023
        said += children[0].finish(-signal.SIGKILL) if len(children) == 1 else children[0].output
        assert sr.status(tmp_path / "run").state in ("dead", "failed")
    for _ in ("resumed", "finished already"):
        for process in start("run", (1000, None, 0)):
            said += process.finish()
        assert outcome("run") == outcome("plain") != []
    assert sr.status(tmp_path / "run").step == total
    assert said.count("Resuming") == 4
    assert "Resume verified" in said
    assert "warning" not in said

"""A library script under the real torchrun, which restarts it."""

import os
import signal
import sys

import pytest

from tests import support, toy
from tests.ranks import hosts

pytestmark = pytest.mark.slow
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def undisturbed(folder):
    toy.run(folder, evals=toy.val(), **hosts.SETTINGS).fit()


def test_an_elastic_restart_carries_on_identically(tmp_path, spawn, ranks):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = hosts.script(run := tmp_path / "run")
    agent = spawn("-m", "torch.distributed.run", *flags, *script, env=LOOPBACK)
    agent.until_step(run, 17)
    os.kill(hosts.children(agent.pid)[0], signal.SIGKILL)
    assert "Resuming" in agent.finish()
    ranks(2, undisturbed, tmp_path / "calm").results()
    support.assert_identical(run, tmp_path / "calm")


def test_one_of_two_agents_is_lost_and_comes_back(tmp_path, spawn, ranks):
    run, port = tmp_path / "run", hosts.free_port()

    def start(number):
        arguments = hosts.agent(run, number, ["127.0.0.1"] * 2, port)
        return spawn(*arguments, env=LOOPBACK | hosts.VARIABLES)

    assert hosts.lose_one_and_bring_it_back(start, run) > 0
    ranks(2, undisturbed, tmp_path / "calm").results()
    support.assert_identical(run, tmp_path / "calm")

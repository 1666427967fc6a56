"""Train on two torchrun agents in two network namespaces; kill one, bring it back, compare.

Needs Linux, root and iproute2. The namespaces are joined only to each other, and are removed
afterwards. From the project's folder:

    sudo .venv/bin/python -m scripts.two_hosts
"""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests import support
from tests.ranks import hosts

ADDRESSES = ["192.0.2.1", "192.0.2.2"]
LINK = "wire"
PORT = 29400


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def two_namespaces() -> Iterator[list[str]]:
    names = [f"steadyrun-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            ip(f"netns add {name}")
            undo.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {LINK}")
            ip(f"-n {name} link set {LINK} up")
            ip(f"-n {name} link set lo up")
        yield names


def main() -> None:
    with contextlib.ExitStack() as undo:
        place = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        names = undo.enter_context(two_namespaces())

        def start(number: int, run: Path) -> support.Process:
            # Python enters the namespace by becoming `ip`, which becomes Python again.
            enter = "import os, sys; os.execvp('ip', ['ip', 'netns', 'exec', sys.argv[1], "
            enter += "sys.executable, *sys.argv[2:]])"
            agent = support.Process(
                ["-c", enter, names[number], *hosts.agent(run, number, ADDRESSES, PORT)],
                Path(tempfile.mkdtemp(dir=place)) / "output.txt",
                env={"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1", **hosts.VARIABLES},
            )
            undo.callback(hosts.power_off, agent)
            return agent

        calm, shaken = place / "calm", place / "shaken"
        for agent in [start(0, calm), start(1, calm)]:
            agent.finish()
        step = hosts.lose_one_and_bring_it_back(lambda number: start(number, shaken), shaken)
        support.assert_identical(shaken, calm)
        print(f"Lost a host, resumed from step {step}, and ended identical.")


if __name__ == "__main__":
    main()

"""Train on two torchrun agents with --parallel ordered, and kill one for good.

The other finishes alone, and must end as one undisturbed process does. From the project's folder:

    .venv/bin/python -m scripts.two_hosts
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests import support, toy
from tests.ranks import hosts

ADDRESSES = ["192.0.2.1", "192.0.2.2"]
LINK = "wire"
SETTINGS = {"parallel": "ordered", "steps": "forever"}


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--namespaces",
        action="store_true",
        help="give each agent a network of its own; needs Linux, root and iproute2",
    )
    apart, port = parser.parse_args().namespaces, hosts.free_port()
    addresses = ADDRESSES if apart else ["127.0.0.1"] * 2
    link = LINK if apart else "lo" if sys.platform == "linux" else "lo0"
    with contextlib.ExitStack() as undo:
        place = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        names = undo.enter_context(two_namespaces()) if apart else []
        shaken, calm = place / "shaken", place / "calm"

        def start(number: int) -> support.Process:
            # Python enters the namespace by becoming `ip`, which becomes Python again.
            enter = "import os, sys; os.execvp('ip', ['ip', 'netns', 'exec', sys.argv[1], "
            enter += "sys.executable, *sys.argv[2:]])"
            words = hosts.agent(shaken, number, addresses, port, "1:2", **SETTINGS)
            agent = support.Process(
                ["-c", enter, names[number], *words] if apart else words,
                place / f"output-{number}.txt",
                env={"GLOO_SOCKET_IFNAME": link, **hosts.VARIABLES},
            )
            undo.callback(hosts.power_off, agent)
            return agent

        hosts.lose_one_for_good(start(0), start(1), shaken)
        toy.run(shaken, evals=toy.val(), quiet=True, **hosts.SETTINGS | SETTINGS).replay(calm)
        support.assert_identical(shaken, calm)
        step = support.journal(shaken, "start")[-1]["step"]
        print(f"Lost a host, went on alone from step {step}, and ended as one process does.")


if __name__ == "__main__":
    main()

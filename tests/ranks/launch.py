"""Run a function on several ranks. They are forked from a warm server, which spares the imports."""

import multiprocessing
import os
import pickle
import sys
import tempfile
from pathlib import Path

from tests import support

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "steadyrun.run.run",
        "pytest",
    ]
)


class Ranks:
    """`function(*args, **options)` in `size` processes that make one world."""

    def __init__(self, parent, size, function, *args, **options):
        self._place = Path(tempfile.mkdtemp(prefix="ranks-", dir=parent))
        self.processes = [
            _CONTEXT.Process(target=_main, args=(self._place, rank, size, function, args, options))
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return "\n".join(path.read_text() for path in sorted(self._place.glob("output-*")))

    def until(self, condition):
        def met():
            alive = all(process.is_alive() for process in self.processes)
            result = condition()
            assert result or alive, self.output
            return result

        return support.wait_until(met)

    def wait(self):
        """Every rank's exit status."""
        for process in self.processes:
            process.join(120)
            assert process.exitcode is not None, f"a rank hangs\n{self.output}"
        return [process.exitcode for process in self.processes]

    def results(self):
        assert not any(self.wait()), self.output
        return [pickle.loads(path.read_bytes()) for path in sorted(self._place.glob("result-*"))]

    def kill(self):
        for process in self.processes:
            process.kill()
        self.wait()


def _main(place, rank, size, function, args, options):
    output = os.open(place / f"output-{rank}", os.O_WRONLY | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        STEADYRUN_MEETING_PLACE=f"file://{place}/store",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )
    (place / f"result-{rank}").write_bytes(pickle.dumps(function(*args, **options)))

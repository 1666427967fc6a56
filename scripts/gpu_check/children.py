"""Each piece of work gets a process of its own, so that a crash or a hang costs one check.

They are forked from a server that has made the imports, and has never touched the device.
"""

import math
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LONGEST = 150  # seconds for one piece
_TAIL = 4000  # characters of output that a failure shows
_WARM = ["torch._dynamo", "peft", "steadyrun.recipes.launch.assembly", "scripts.gpu_check.checks"]

deadline = math.inf


class Failed(Exception):
    pass


class Killed(Failed):
    pass


class Skipped(Exception):
    pass


def call(function: Callable[..., Any], *args: Any) -> Any:
    if (left := deadline - time.monotonic()) <= 0:
        raise Skipped("the time ran out")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_WARM)
    with tempfile.TemporaryDirectory() as name:
        output, result = Path(name, "output"), Path(name, "result")
        output.touch()
        child = context.Process(target=_main, args=(output, result, function, args))
        child.start()
        child.join(min(left, _LONGEST))
        status = child.exitcode
        child.kill()
        child.join()
        said = output.read_text(errors="replace")[-_TAIL:]
        if status is None and left < _LONGEST:
            raise Skipped("the time ran out")
        if status is None:
            raise Failed(f"{said}\nIt did not end within {_LONGEST} s.")
        if status < 0:
            kind = Killed if status == -signal.SIGKILL else Failed
            raise kind(f"{said}\nIt died of signal {-status}.")
        if status:
            raise Failed(said)
        return pickle.loads(result.read_bytes())


def _main(output: Path, result: Path, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    try:
        result.write_bytes(pickle.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None

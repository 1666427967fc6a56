"""Send a run's curves to Weights & Biases or MLflow.

The client runs in a process of its own, `track_process`. In this one its retries would draw on the
global generators, and it would take over logging and the exit.
"""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import threading
from typing import IO, Any, Literal

from steadyrun import events
from steadyrun.base import console, files
from steadyrun.errors import BadInput, require, unknown
from steadyrun.hooks import track_process
from steadyrun.hooks.track_clients import CLIENTS, MLFLOW_OPTIONS

_HURRIED_SECONDS = 3.0  # the wait at the end, when a signal or the time limit has stopped the run


class Track:
    """A hook that keeps one tracker run for the run folder, with its settings and every row.

    For "wandb", `options` go to `wandb.init`. For "mlflow" they are `tracking_uri`,
    `experiment_name`, `experiment_id`, `run_name` and `tags`. They are never written or shown.
    A tracker that fails is tried again, and never stops training.
    """

    inherited = False  # by a replay

    def __init__(self, tracker: Literal["wandb", "mlflow"], **options: Any) -> None:
        if tracker not in CLIENTS:
            raise unknown("tracker", tracker, CLIENTS)
        if importlib.util.find_spec(tracker) is None:
            require(tracker, tracker)
        for name in sorted(options.keys() - MLFLOW_OPTIONS) if tracker == "mlflow" else ():
            raise unknown("option of mlflow", name, MLFLOW_OPTIONS)
        try:
            self._options = pickle.dumps(options)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BadInput(f"Expected plain values as the options of {tracker}: {error}.") from None
        self._tracker = tracker
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, run: Any, event: events.Event) -> None:
        if isinstance(event, events.Start) and run.is_chief:
            try:
                self._start(os.fspath(run.folder))
            except OSError as error:
                console.warn(f"Cannot start {self._tracker}: {error}. Training is unaffected.")
        elif isinstance(event, events.End) and (process := self._process):
            self._process = None
            # A Loop has no `stopping`, and ends by an exception whenever it is stopped.
            hurried = event.state == "stopped" and getattr(run, "stopping", True)
            self._finish(process, event.state, hurried=hurried)

    def _start(self, folder: str) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", track_process.__name__, self._tracker, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a client's messages may quote its credentials
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # so that it sends the last rows after a Ctrl-C or a kill
        )
        assert process.stdin and process.stdout
        self._listener = threading.Thread(
            target=_relay, args=[process.stdout], name="tracker", daemon=True
        )
        self._listener.start()
        process.stdin.write(self._options)
        process.stdin.flush()

    def _finish(self, process: "subprocess.Popen[bytes]", state: str, *, hurried: bool) -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(f"{state}\n".encode())
        # It leaves by itself after its own time limit, so a hurried end need not wait for it.
        waited, limit = 0.0, _HURRIED_SECONDS if hurried else track_process.LAST_SECONDS + 5
        while process.poll() is None and waited < limit:
            files.pause(0.05)
            waited += 0.05
        if process.poll() is None and hurried:
            return
        process.kill()
        self._listener.join(1)
        if process.wait():
            console.warn(
                f"{self._tracker} may lack some of this run's rows. They are all in metrics.jsonl, "
                "and the next start sends them, even if the run has finished."
            )


def _relay(messages: IO[bytes]) -> None:
    with messages:
        for line in messages:
            kind, _, text = line.decode(errors="replace").rstrip().partition(" ")
            (console.warn if kind == "warn" else console.say)(text)

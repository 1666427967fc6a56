"""The process that follows `metrics.jsonl` and gives its rows to a tracker. No torch.

Its input is the pickled options and, at the end, a line with the run's last state. Its output is
lines for the user. The file is the queue: whatever a failure left unsent is found there again.
"""

import contextlib
import os
import pickle
import re
import sys
import threading
import time
from typing import Any

from filelock import FileLock

from steadyrun.control import lock
from steadyrun.hooks.track_clients import CLIENTS, Client
from steadyrun.store import metrics
from steadyrun.store.folder import Folder, new_id, read_settings

LAST_SECONDS = 60.0  # for the last rows, once the trainer has ended

_POLL_SECONDS = 1.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 120.0
_USER_INFO = re.compile(r"(?<=://)\S*@")
_SECRET_NAME = re.compile("key|token|password|secret", re.IGNORECASE)


class Follower:
    def __init__(self, tracker: str, folder: Folder, options: dict[str, Any], out: int) -> None:
        self._tracker, self._folder, self._options, self._out = tracker, folder, options, out
        self._client: Client | None = None
        self._state, self._ended = "killed", threading.Event()
        self._turn, self._token = folder.path / f".{tracker}-turn", new_id()
        self._failing = False

    def run(self) -> bool:
        """Whether the tracker has every row."""
        self._turn.write_text(self._token)
        for watch in (self._hear_the_end, self._watch_the_trainer):
            threading.Thread(target=watch, daemon=True).start()
        retry = _FIRST_RETRY_SECONDS
        # The process of the start before may still be sending, and the two would send a row twice.
        with FileLock(self._folder.path / f".{self._tracker}-lock"):
            while not self._ended.is_set():
                if self._try_to_send(last=False):
                    retry = _FIRST_RETRY_SECONDS
                    self._ended.wait(_POLL_SECONDS)
                else:
                    self._ended.wait(retry)
                    retry = min(2 * retry, _LONGEST_RETRY_SECONDS)
            return self._try_to_send(last=True)

    def _try_to_send(self, *, last: bool) -> bool:
        try:
            if self._client is None:
                self._client = self._open()
            # The tracker's last row is among them, as it may have grown.
            self._client.send(metrics.rows_from(self._folder.metrics, self._client.last_step))
            if last:
                self._client.finish(self._state)
        except Exception as error:
            self._client = None  # the next one asks the tracker what has arrived
            if not self._failing:
                reason = self._without_secrets(f"{type(error).__name__}: {error}")
                self._tell("warn", f"{self._tracker} failed ({reason}). Training is unaffected.")
            self._failing = True
            return False
        if self._failing:
            self._tell("say", f"{self._tracker} has caught up.")
        self._failing = False
        return True

    def _open(self) -> Client:
        folder = self._folder
        settings = {
            name: _USER_INFO.sub("", value) if isinstance(value, str) else value
            for name, value in read_settings(folder.path).items()
        }
        client = CLIENTS[self._tracker](folder, folder.read_marker()["id"], settings, self._options)
        self._tell("say", self._without_secrets(f"Tracking in {client.place}."))
        return client

    def _hear_the_end(self) -> None:
        self._state = sys.stdin.buffer.readline().decode().strip() or "killed"
        self._ended.set()

    def _watch_the_trainer(self) -> None:
        """An interrupt in a notebook ends a start without a word, and leaves the input open."""
        while not self._ended.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):
                if lock.is_held(self._folder) is False or self._turn.read_text() != self._token:
                    self._ended.set()
        time.sleep(LAST_SECONDS)
        os._exit(1)

    def _without_secrets(self, text: str) -> str:
        for name, value in [*os.environ.items(), *self._options.items()]:
            if _SECRET_NAME.search(name) and isinstance(value, str) and len(value) >= 8:
                text = text.replace(value, "***")
        return " ".join(_USER_INFO.sub("***@", text).split())[:300]

    def _tell(self, kind: str, text: str) -> None:
        with contextlib.suppress(OSError):  # the trainer may be dead
            os.write(self._out, f"{kind} {text}\n".encode(errors="replace"))


def main() -> None:
    tracker, folder = sys.argv[1:]
    out = os.dup(1)
    os.dup2(2, 1)  # what the clients print is not for the user
    options = pickle.load(sys.stdin.buffer)  # from the trainer, through a pipe of its own
    os._exit(0 if Follower(tracker, Folder(folder), options, out).run() else 1)


if __name__ == "__main__":
    main()

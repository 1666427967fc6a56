"""A thread that reads the inbox and publishes the status, so that the loop touches neither."""

import contextlib
import errno
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from steadyrun.base import console
from steadyrun.control import status
from steadyrun.control.commands import Command
from steadyrun.control.inbox import Answer, Inbox
from steadyrun.store.folder import Folder

# Each look holds up a small model's step, so the pause grows while no command comes.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _GROWTH = 0.05, 0.25, 1.5  # seconds, and a factor
_PUBLISH_SECONDS = 1.0


class Watcher:
    def __init__(self, folder: Folder, describe: Callable[[], status.Status]) -> None:
        self.inbox = Inbox(folder)
        self.arrived: deque[Command] = deque()
        self._folder, self._describe = folder, describe
        self._seen: set[str] = set()
        self._publishing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="inbox", daemon=True)

    def start(self) -> None:
        self._look()
        self.publish()
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def publish(self) -> None:
        # The next attempt is a second away, and training must not wait for this file.
        with self._publishing, contextlib.suppress(OSError):
            current = self._describe()
            try:
                status.publish(self._folder, current)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    message = current.message or f"{status.DISK}: {error.strerror}"
                    status.publish_on_full_disk(self._folder, replace(current, message=message))

    def _watch(self) -> None:
        published, pause = time.monotonic(), _SHORTEST_PAUSE
        while not self._closed.wait(pause):
            known = len(self._seen)
            self._look()
            is_quiet = len(self._seen) == known
            pause = min(pause * _GROWTH, _LONGEST_PAUSE) if is_quiet else _SHORTEST_PAUSE
            if time.monotonic() - published >= _PUBLISH_SECONDS:
                published = time.monotonic()
                self.publish()

    def _look(self) -> None:
        with contextlib.suppress(OSError):
            for command in self.inbox.waiting(self._seen):
                if command.name == "stacks":  # answered from here, as the loop may be stuck
                    console.say(dump := stacks())
                    self.inbox.answer(command, Answer(self._describe().step, dump))
                else:
                    self.arrived.append(command)
                self._seen.add(command.id)


def stacks() -> str:
    frames = sys._current_frames()
    return "\n".join(
        f"Thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident]))
        for thread in threading.enumerate()
        if thread.ident in frames and thread is not threading.current_thread()
    )

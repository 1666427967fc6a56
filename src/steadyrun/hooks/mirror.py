"""Keep a copy of the run elsewhere, and carry on from it on an empty machine."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from steadyrun import events
from steadyrun.base import console, files, heartbeat
from steadyrun.errors import BadInput, Error
from steadyrun.hooks.remote import Remote, needs_fetch, redacted
from steadyrun.store.folder import Folder, Location

if TYPE_CHECKING:
    from steadyrun.run.run import Run

_COMMAND_SECONDS = 5.0  # that an acknowledgement waits for the journal to be mirrored
_END_SECONDS = 20.0  # that the end of a start waits for a mirror that is failing
_LONGEST_RETRY = 30.0


class Mirror:
    """A hook that copies new files to `url` in the background: a mounted drive, S3, GCS, ...

    `options` go to the fsspec file system. On a drive, the folder above the mirror must exist:
    that is how a drive that is not mounted is told from a mirror that is new.
    """

    inherited = False  # by a replay

    def __init__(self, url: Location, **options: Any) -> None:
        self._remote = Remote(os.fspath(url), options)
        self._checked = False
        self._couriers: list[Uploader] = []

    def fetch(self, run: Location) -> None:
        """If the folder `run` has no checkpoint, fill it from the mirror. `fit()` does this too."""
        folder = Folder(run)
        if not needs_fetch(folder):
            return
        try:
            if self._remote.check(folder):
                folder.path.mkdir(parents=True, exist_ok=True)
                with FileLock(folder.path / ".fetch-lock"):  # several ranks may be here
                    if needs_fetch(folder):
                        self._remote.fetch(folder)
        except BadInput:
            raise
        except Exception as error:
            raise Error(
                f"Cannot reach the mirror {self._remote.name} ({_reason(error)}). It may hold this "
                "run, so the run does not start afresh. Mount or create what holds the mirror, "
                "or leave the mirror out."
            ) from None

    def _mend(self, folder: Folder) -> None:
        """Called by a start that has found damage."""
        try:
            for name in self._remote.mend(folder):
                console.warn(f"{name} was damaged or missing. Fetched it from {self._remote.name}.")
        except BadInput:
            raise
        except Exception as error:
            console.warn(f"Cannot mend the run from {self._remote.name} ({_reason(error)}).")

    def __call__(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Opening):
            self._open(Folder(run.folder))
        elif self._couriers:
            journal, everything = self._couriers
            if isinstance(event, events.Start | events.Saved):
                everything.ask()
            elif isinstance(event, events.Commanded | events.Trouble):
                journal.ask()
                if isinstance(event, events.Commanded):
                    # A journal is of no use without a first checkpoint beside it.
                    for uploader in (journal, everything)[: 1 if everything.has_delivered else 2]:
                        uploader.wait(time.monotonic() + _COMMAND_SECONDS)
            elif isinstance(event, events.End):
                self._close()

    def _open(self, folder: Folder) -> None:
        def checked(send: Callable[[Folder], None]) -> Callable[[], None]:
            def deliver() -> None:
                if not self._checked:
                    self._remote.check(folder)
                    self._checked = True
                send(folder)

            return deliver

        self.fetch(folder.path)
        try:
            checked(lambda folder: None)()
        except BadInput:
            raise
        except Exception:
            pass  # the run is here, so it goes on; the uploader tells of the outage
        for uploader in self._couriers:
            uploader.dismiss()
        self._couriers = [
            Uploader(checked(self._remote.send_journal), None),
            Uploader(checked(self._remote.send), self._remote.name),
        ]

    def _close(self) -> None:
        everything, deadline = self._couriers[-1], time.monotonic() + _END_SECONDS
        everything.ask()
        while everything.behind and not (everything.failing and time.monotonic() > deadline):
            files.pause(0.02)
        if everything.behind:
            console.warn(
                f"The mirror {self._remote.name} lacks the end of the run. "
                "Start the run again when it is back, to bring it up to date."
            )
        while self._couriers:
            self._couriers.pop().dismiss()


class Uploader:
    """Delivers on a thread of its own, again after each request, and retries until it works."""

    def __init__(self, deliver: Callable[[], None], name: str | None) -> None:
        self.failing = self.has_delivered = False
        self._deliver, self._name = deliver, name
        self._asked = self._done = 0
        self._wake, self._dismissed = threading.Event(), False
        threading.Thread(target=self._work, name="mirror", daemon=True).start()

    @property
    def behind(self) -> bool:
        return self._done < self._asked

    def ask(self) -> None:
        self._asked += 1
        self._wake.set()

    def wait(self, until: float) -> None:
        while self.behind and not self.failing and time.monotonic() < until:
            heartbeat.pulse()
            time.sleep(0.005)

    def dismiss(self) -> None:
        self._dismissed = True
        self._wake.set()

    def _work(self) -> None:
        delay: float | None = None
        while self._wake.wait(delay) or delay:
            self._wake.clear()
            if self._dismissed:
                return
            asked = self._asked
            try:
                self._deliver()
            except Exception as error:  # each file system has errors of its own
                if self._name and not self.failing:
                    console.warn(
                        f"Cannot write to the mirror {self._name} ({_reason(error)}). "
                        "Training goes on, and the mirror will catch up."
                    )
                self.failing, delay = True, min(2 * (delay or 0.1), _LONGEST_RETRY)
            else:
                if self._name and self.failing:
                    console.say(f"The mirror {self._name} has caught up.")
                self._done, self.failing, self.has_delivered, delay = asked, False, True, None


def _reason(error: Exception) -> str:
    return redacted(f"{type(error).__name__}: {error}")

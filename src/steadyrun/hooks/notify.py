"""Notices by e-mail, chat or webhook, through Apprise."""

import math
import tempfile
import threading
import time
from pathlib import Path

from steadyrun import events
from steadyrun.base import console, intervals
from steadyrun.errors import BadInput, require
from steadyrun.hooks.wrappers import reporting
from steadyrun.run.run import Run
from steadyrun.store import plot
from steadyrun.store.folder import Folder


class Notify:
    """A hook that tells of new best scores, trouble, failure and the end. It only reports.

    A best is told once it is saved, and only if it is beyond `threshold`. Bests and troubles are
    each told at most once per `gap`. The end of a start waits `timeout` for notices on their way.
    The URLs are never written or shown.
    """

    inherited = False  # by a replay

    def __init__(
        self,
        *urls: str,
        threshold: float | None = None,
        gap: float | str = "10m",
        timeout: float | str = "15s",
    ) -> None:
        self._apprise = require("apprise", "notify")
        # Its parallel mode uses threads that Python waits for at exit, whatever our time limit.
        self._targets = self._apprise.Apprise(asset=self._apprise.AppriseAsset(async_mode=False))
        for number, url in enumerate(urls, 1):
            if not self._targets.add(url):
                raise BadInput(
                    f"Apprise does not understand notice URL number {number}. Expected one such "
                    "as mailto://user:password@example.com or ntfy://topic."
                )
        self._threshold = threshold
        self._gap, self._timeout = intervals.seconds(gap), intervals.seconds(timeout)
        self._unsaved: dict[int, events.NewBest] = {}
        self._waiting: dict[str, str] = {}  # the latest message of each kind that is held back
        self._told: dict[str, float] = {}
        self._senders: list[threading.Thread] = []
        self._started_at = 0
        self._safely = reporting(self._handle)

    def __call__(self, run: Run, event: events.Event) -> None:
        if run.is_chief:
            self._safely(run, event)

    def _handle(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Start):
            self._started_at = event.step
        elif isinstance(event, events.NewBest) and event.step and self._is_news(run, event):
            self._unsaved[event.step] = event
        elif isinstance(event, events.Saved) and (best := self._unsaved.pop(event.step, None)):
            self._waiting["new best"] = f"{best.metric} is {best.score:.5g} at step {best.step}."
        elif isinstance(event, events.Trouble):
            self._waiting["trouble"] = event.message
        elif isinstance(event, events.End):
            self._end(run, event)
        for kind in list(self._waiting):
            if time.monotonic() - self._told.get(kind, -math.inf) >= self._gap:
                self._told[kind] = time.monotonic()
                self._send(run, kind, self._waiting.pop(kind))

    def _is_news(self, run: Run, best: events.NewBest) -> bool:
        sign = 1 if (run.config.best or "").endswith(":max") else -1
        return self._threshold is None or sign * (best.score - self._threshold) >= 0

    def _end(self, run: Run, event: events.End) -> None:
        lines = [f"The run {event.state} at step {event.step}.", *self._waiting.values()]
        lines += [f"{type(event.error).__name__}: {event.error}"] if event.error else []
        self._waiting.clear()
        with tempfile.TemporaryDirectory() as scratch:
            if event.state != "finished" or event.step != self._started_at:
                picture = Path(scratch, plot.NAME)
                picture.write_bytes(plot.draw(Folder(run.folder)))
                self._send(run, event.state, "\n".join(lines), picture)
            deadline = time.monotonic() + self._timeout
            for sender in self._senders:
                sender.join(max(deadline - time.monotonic(), 0))
        if any(sender.is_alive() for sender in self._senders):
            console.warn(f"Gave up on a notice after {console.duration(self._timeout)}.")

    def _send(self, run: Run, kind: str, body: str, picture: Path | None = None) -> None:
        def send() -> None:
            delivered = self._targets.notify(
                title=" ".join(console.printable(f"{run.folder.name}: {kind}").split()),
                body=console.printable(body),
                body_format=self._apprise.NotifyFormat.TEXT,  # never markup
                attach=str(picture) if picture else None,
            )
            if not delivered:
                console.warn(f"A notice ({kind}) could not be delivered. Training is unaffected.")

        sender = threading.Thread(target=send, name="notice", daemon=True)
        self._senders = [*(other for other in self._senders if other.is_alive()), sender]
        sender.start()

"""Keep a second copy of the run elsewhere, and carry on from it on an empty machine.

`Mirror` is the hook. Before a start reads the folder, `pull` repairs or fills it; once the start
is accepted, it takes the mirror over with a new `generation`; from then on `push` writes to it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from steadyrun import events
from steadyrun.base import console
from steadyrun.control import lock
from steadyrun.control.journal import Journal
from steadyrun.errors import BadInput, Damaged, Error
from steadyrun.hooks.mirror import compare
from steadyrun.hooks.mirror.address import Address
from steadyrun.hooks.mirror.contents import Copy, settings_are_sound
from steadyrun.hooks.mirror.generation import Generation, Replaced
from steadyrun.hooks.mirror.pull import Pull, needs_fetch
from steadyrun.hooks.mirror.push import Push
from steadyrun.hooks.mirror.record import Record
from steadyrun.hooks.mirror.store import Store, connect
from steadyrun.hooks.mirror.uploader import Uploader
from steadyrun.restore import recovery
from steadyrun.store.folder import Folder, Location, read_assets

_COMMAND_SECONDS = 5.0  # that an acknowledgement waits for the journal to be mirrored
_END_SECONDS = 20.0  # that the end of a start waits for a mirror that is failing


class _Handle(Protocol):
    @property
    def folder(self) -> Path: ...


class Mirror:
    """A hook that copies new files to `url` in the background: a mounted drive, S3, GCS, ...

    `options` go to the fsspec file system. On a drive, the folder above the mirror must exist:
    that is how a drive that is not mounted is told from a mirror that is new.
    """

    inherited = False  # by a replay

    def __init__(self, url: Location, **options: Any) -> None:
        self._address = Address(os.fspath(url), options)
        self._store = connect(self._address)
        self._links: dict[Path, Link] = {}  # by run folder, on rank 0

    def fetch(self, run: Location) -> None:
        """If the folder `run` has no checkpoint, fill it from the mirror. `fit()` does this too.

        It also repairs what is read before `fit()`: the journal, the settings and the assets.
        """
        folder = Folder(run)
        folder.check_usable()
        if _can_be_opened(folder) or lock.is_held(folder):
            return
        link = Link(folder, self._store, self._address)
        if link.finds_run():
            folder.path.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.path / ".fetch-lock"):  # several ranks may be here
                if not _can_be_opened(folder):
                    link.pull()

    def __call__(self, run: _Handle, event: events.Event) -> None:
        if isinstance(event, events.Opening):
            if earlier := self._links.pop(run.folder, None):
                earlier.dismiss()
            link = self._links[run.folder] = Link(Folder(run.folder), self._store, self._address)
            link.pull()
        elif run.folder in self._links:
            self._links[run.folder].handle(event)
            if isinstance(event, events.End):
                del self._links[run.folder]

    def _mend(self, folder: Folder) -> None:
        """Called by a start that has found damage."""
        self._links[folder.path].pull(thorough=True)

    def _take_over(self, folder: Folder) -> bool:
        """Called by a start once it is accepted. Returns whether the folder has changed."""
        return self._links[folder.path].take_over()


class Link:
    """One start's dealings with its mirror."""

    def __init__(self, folder: Folder, store: Store, address: Address) -> None:
        compare.check_apart(folder, store)
        self._folder, self._store, self._address = folder, store, address
        self._record = Record.read(folder)
        self._copy = Copy(store, self._record)
        self._push = Push(folder, self._copy, self._record)
        self._uploaders: list[Uploader] = []
        self._is_reachable, self._was_vacant = True, False
        self._verdict: Exception | None = None  # why this start writes no more to the mirror

    def finds_run(self) -> bool:
        """Look without making the folder, which a start that is refused must not leave behind."""
        try:
            self._copy.survey()
        except BadInput:
            raise
        except Exception as error:
            self._go_on_without(error)
            return False
        compare.check_is_mirror(self._copy)
        return not self._copy.is_vacant

    def pull(self, *, thorough: bool = False) -> None:
        """Unless it is `thorough`, a file whose stamp is unchanged counts as whole."""
        if thorough:
            self._record.here.clear()
        try:
            Pull(self._folder, self._copy, self._record).run()
        except BadInput:
            raise
        except Exception as error:
            self._go_on_without(error)
            if thorough:
                reason = self._address.explain(error)
                console.warn(f"Cannot mend the run from {self._store.name} ({reason}).")
        else:
            self._is_reachable, self._was_vacant = True, self._copy.is_vacant

    def take_over(self) -> bool:
        """The last trainer may have written until now, so the folder is pulled once more."""
        pull = Pull(self._folder, self._copy, self._record)
        try:
            if self._is_reachable:
                generation = Generation(self._store)
                self._push.adopt(generation, pull.run())
        except BadInput:
            raise
        except Exception as error:
            self._was_vacant &= not pull.fetched
            self._go_on_without(error)
        return bool(pull.fetched)

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.Start):
            self._push.begin(self._url if self._address.is_recordable else None)
            self._uploaders = [
                Uploader(self._heeding(self._push.send_journal)),
                Uploader(self._heeding(self._push.send), self._tell_of_outage),
            ]
        if not self._uploaders:
            return
        journal, everything = self._uploaders
        if isinstance(event, events.End):
            self._close(everything, tell=event.error is None)
            return
        if isinstance(event, events.Start | events.Saved):
            everything.ask()
        elif isinstance(event, events.Trouble):
            journal.ask()
        elif isinstance(event, events.Commanded):
            journal.ask()
            journal.wait(_COMMAND_SECONDS)
            if journal.failing or not self._push.has_checkpoint:  # it needs a claim, or room
                everything.ask()
                everything.wait(_COMMAND_SECONDS)
        if isinstance(self._verdict, Replaced):
            raise Error(f"{self._replaced} It stops here.")

    def dismiss(self) -> None:
        for uploader in self._uploaders:
            uploader.dismiss()

    @property
    def _url(self) -> str:
        return self._address.url if "://" in self._address.url else self._store.root

    @property
    def _replaced(self) -> str:
        return (
            f"This trainer was replaced: a later start of the run has taken over the mirror "
            f"{self._store.name}. To follow it, move {self._folder} away and start again."
        )

    def _go_on_without(self, error: Exception) -> None:
        """If the run is here, it goes on, and the uploader tells of the outage."""
        if needs_fetch(self._folder) and not self._was_vacant:
            raise Error(
                f"Cannot reach the mirror {self._store.name} ({self._address.explain(error)}). It "
                "may hold this run, so the run does not start afresh. Mount or create what holds "
                "the mirror, or leave the mirror out."
            ) from None
        self._is_reachable = False

    def _heeding(self, deliver: Callable[[], None]) -> Callable[[], None]:
        def heed() -> None:
            try:
                deliver()
            except (Replaced, BadInput) as verdict:
                if not self._verdict and isinstance(verdict, BadInput):
                    console.warn(f"{verdict} Training goes on without a mirror.")
                self._verdict = self._verdict or verdict
                self.dismiss()

        return heed

    def _tell_of_outage(self, error: Exception | None) -> None:
        if error is None:
            console.say(f"The mirror {self._store.name} has caught up.")
        else:
            console.warn(
                f"Cannot write to the mirror {self._store.name} ({self._address.explain(error)}). "
                "Training goes on, and the mirror will catch up."
            )

    def _close(self, everything: Uploader, *, tell: bool) -> None:
        everything.ask()
        everything.drain(_END_SECONDS, lambda: self._push.is_getting_through)
        self.dismiss()
        if isinstance(self._verdict, Replaced):
            if tell:
                console.warn(self._replaced)
        elif self._verdict:
            console.warn(f"This start was not copied to the mirror. {self._verdict}")
        elif everything.behind:
            console.warn(
                f"The mirror {self._store.name} lacks the end of the run. "
                "Start the run again when it is back, to bring it up to date."
            )


def _can_be_opened(folder: Folder) -> bool:
    try:
        if needs_fetch(folder) or not recovery.has_begun(folder):
            return False
        read_assets(folder.name)
        settings = compare.read(folder.settings)
        return bool(Journal(folder).entries) and settings_are_sound(settings, edited=True)
    except Damaged:
        return False

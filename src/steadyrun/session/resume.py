"""Open a run folder: begin a run, or check that this is the same run and carry it on."""

import contextlib
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from steadyrun.base import console, files
from steadyrun.control.inbox import Answer, Inbox
from steadyrun.control.journal import Entry, Journal
from steadyrun.errors import BadInput, Damaged
from steadyrun.restore import recovery
from steadyrun.runtime.world import World
from steadyrun.session import identity
from steadyrun.store.folder import Folder, new_id, settings_condition

_SENDING_SECONDS = 60


@runtime_checkable
class Backup(Protocol):
    """A hook that keeps a second copy of the run."""

    def _mend(self, folder: Folder) -> object:
        """Fetch good copies of damaged files."""

    def _take_over(self, folder: Folder) -> bool:
        """Shut earlier trainers out, and fetch what they added. True if there was any."""


class Resume:
    """What a start finds in the folder, with the help of those `hooks` that keep a copy."""

    def __init__(
        self,
        folder: Folder,
        journal: Journal,
        world: World,
        hooks: Iterable[object] = (),
    ) -> None:
        self._folder, self._journal, self._world = folder, journal, world
        self._backups = [hook for hook in hooks if isinstance(hook, Backup)]
        # Senders' clocks may be wrong, so what was meant for the last trainer is noted by name.
        self._left_over = {command.id for command in Inbox(folder).waiting()}
        self.previous: Entry | None = None
        self.false_start = False
        self._open()

    @property
    def has_begun(self) -> bool:
        return self.found.manifest is not None and not self.false_start

    def read(self) -> None:
        folder, journal, world = self._folder, self._journal, self._world
        journal.take_over(world.on_chief(lambda: Journal(folder)), writes=world.is_chief)
        self.found = self._recover()
        if journal.torn:
            console.warn(
                f"The last line of {folder.journal} is torn or damaged, and is passed over."
            )
        if self.found.manifest and not journal.entries:
            console.warn(
                f"{folder.journal} is missing or empty. Changes sent after step "
                f"{self.found.manifest.step} are lost, and this start cannot be checked against "
                "the last."
            )

    def check(self, now: dict[str, Any], misfit: str | None, *, warm_start: bool = False) -> None:
        """Refuse another run's folder, and clear one whose run failed before its first step.

        `now` is this start's identity. `misfit` says why the checkpoint does not fit the model.
        """
        changed = _differences(self._journal, now, misfit) if self.found.manifest else []
        if changed and not self.false_start:
            raise BadInput(
                f"{self._folder} holds another run: {'; '.join(changed)}. To carry it on, start it "
                "as before. To begin a new run, name another folder or delete this one. In "
                "another, --init-from (init_from= in a script) takes this one's weights, and "
                "`steadyrun fork` its whole state."
            )
        # Only now, because a start that is refused must not replace a trainer elsewhere.
        if self._take_over():
            self._open()
            self.check(now, misfit, warm_start=warm_start)
            return
        half_cleared = self._journal.last("began") and not self.found.manifest
        if changed or half_cleared or (self.false_start and warm_start):
            self._world.on_chief(lambda: recovery.clear_false_start(self._folder))
            self.read()
            self.previous = None

    def describe(self, assets: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
        """Write the marker, assets and settings, mending them if need be. Returns the run's id."""
        folder, named = self._folder, self._journal.last("start", "fork", "replay")
        run_id: str = named["run"] if named else new_id()
        try:
            run_id = folder.read_marker()["id"]
        except Damaged as damage:
            if named:
                console.warn(f"{damage}. Writing it again.")
        with contextlib.suppress(OSError):
            condition = settings_condition(folder.settings.read_bytes())
            if condition in ("edited", "damaged"):
                console.warn(f"{folder.settings} was {condition} since the last start.")

        def write() -> None:
            folder.describe(assets, run_id)
            folder.write_settings(settings)

        files.retry_write(write, f"write to {folder}")
        return run_id

    def tidy(self) -> None:
        """Clear away what earlier trainers left in the folder."""
        folder, journal = self._folder, self._journal
        files.retry_write(lambda: _tidy_inbox(folder, journal, self._left_over), "clear the inbox")
        files.retry_write(lambda: _remove_leftovers(folder), "clear away unfinished files")

    def _open(self) -> None:
        folder, journal = self._folder, self._journal
        self.read()
        self.previous = journal.last("start")
        self.false_start = self._world.on_chief(lambda: recovery.is_false_start(folder, journal))

    def _take_over(self) -> bool:
        """Once. Returns whether the folder has changed."""
        backups, self._backups = self._backups, []
        if not backups:
            return False
        return any(self._world.on_chief(lambda: [b._take_over(self._folder) for b in backups]))

    def _recover(self) -> recovery.Recovery:
        """Damaged files are fetched first, so that no step is trained again for nothing."""
        folder, journal, world = self._folder, self._journal, self._world
        if self._backups:
            with contextlib.suppress(Damaged):
                if not (found := recovery.recover(folder, journal, world)).damage:
                    return found
            world.on_chief(lambda: [backup._mend(folder) for backup in self._backups])
        return recovery.recover(folder, journal, world)


def _differences(journal: Journal, now: dict[str, Any], misfit: str | None) -> list[str]:
    previous, last = journal.last("start"), journal.last("start", "fork")
    was = previous["identity"] if previous else {}
    if last is not previous:  # a branch may try other things, as long as its state still fits
        was = {name: was[name] for name in ("tasks", "optimizer", identity.FROZEN) if name in was}
    return identity.differences(was, now) + ([f"in the model, {misfit}"] if misfit else [])


def _tidy_inbox(folder: Folder, journal: Journal, left_over: set[str]) -> None:
    """Answer what the last trainer took but did not answer; refuse what was meant for it."""
    inbox, taken = Inbox(folder), {entry.get("id"): entry for entry in journal.entries}
    inbox.tidy()
    for command in inbox.waiting():
        if command.id in taken:
            inbox.answer(command, Answer(taken[command.id]["step"]))
        elif command.name != "set" and command.id in left_over:
            inbox.answer(command, Answer(None, "The trainer ended before it took this.", True))


def _remove_leftovers(folder: Folder) -> None:
    """What killed trainers were writing. Senders and exports may be at work, and are left alone."""
    for path in files.leftovers(folder.aside):
        shutil.rmtree(path, ignore_errors=True)
    for inner in (folder.path, folder.aside, folder.assets, folder.evals, folder.path / "samples"):
        for path in filter(Path.is_file, files.leftovers(inner)):
            path.unlink(missing_ok=True)
    for path in files.leftovers(folder.inbox):
        if time.time() - path.stat().st_mtime > _SENDING_SECONDS:
            path.unlink(missing_ok=True)

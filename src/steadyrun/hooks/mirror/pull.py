"""Bring from the mirror what the folder lacks: the whole run, or files that are damaged."""

import contextlib
from collections.abc import Iterable

from steadyrun.base import console, files
from steadyrun.control.journal import Journal
from steadyrun.errors import Damaged
from steadyrun.hooks.mirror import compare, curves
from steadyrun.hooks.mirror.compare import Local
from steadyrun.hooks.mirror.contents import (
    ASSETS,
    CHECKPOINTS,
    CURVE,
    INDEX,
    JOURNAL,
    MARKER,
    PICTURE,
    REPORT_FOLDERS,
    SETTINGS,
    Copy,
    is_plain,
    settings_are_sound,
)
from steadyrun.hooks.mirror.history import NO_LIMIT, History
from steadyrun.hooks.mirror.record import Record, local_stamp
from steadyrun.restore import recovery
from steadyrun.store.catalog import CheckpointCatalog, Checkpoints
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import File, Manifest, check_file

_FETCHING = ".fetching"  # is in the folder while a fetch is incomplete
_TRIES = 10  # a live trainer may delete a checkpoint while it is being fetched


def needs_fetch(folder: Folder) -> bool:
    return (folder.path / _FETCHING).exists() or not folder.step_manifests()


class Pull:
    """One look at both sides. `fetched` names the files that it has changed so far."""

    def __init__(self, folder: Folder, copy: Copy, record: Record) -> None:
        self.fetched: list[str] = []
        self._folder, self._copy, self._record = folder, copy, record

    def run(self) -> History:
        """Returns the journal that both sides now agree on."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(FileNotFoundError):
                return self._try()
        return self._try()

    def _try(self) -> History:
        folder, copy = self._folder, self._copy
        if not copy.survey():
            raise FileNotFoundError("it changes faster than it can be read")
        local, is_empty = Local(folder), needs_fetch(folder)
        untouched = self._record.fetched == files.checksum(local.history.to_bytes())
        compare.check(local, copy, may_be_behind=is_empty or untouched)
        if copy.is_vacant:
            return History()
        if not compare.is_same_run(local, copy):
            if folder.holds_run:
                recovery.clear_false_start(folder)
                folder.marker.unlink(missing_ok=True)
            local, is_empty = Local(folder), True
        if is_empty:
            size = console.size(sum(max(stamp.size, 0) for stamp in copy.listing.values()))
            console.say(f"Fetching the run from {copy.name}: {size}.")
            files.write(folder.path / _FETCHING, b"")
        follows, earlier = is_empty or untouched, len(self.fetched)
        history = copy.history.merge(local.history)
        self._description(replace=follows and history.texts != local.history.texts)
        self._curve(local, history)
        self._journal(history)
        self._checkpoints(local, history)
        if follows:
            self._reports()
            if not (folder.path / INDEX).exists() and folder.checkpoints.is_dir():
                CheckpointCatalog(folder).write_index()
            self._record.fetched = files.checksum(history.to_bytes())
            (folder.path / _FETCHING).unlink(missing_ok=True)
        else:
            for name in self.fetched[earlier:]:
                console.warn(f"{name} was damaged or missing. Fetched it from {copy.name}.")
        self._record.write(folder)
        return history

    def _journal(self, history: History) -> None:
        try:
            is_right = Journal(self._folder).entries == history.entries
        except Damaged:  # if the mirror lacks that line too, the start stops and names it
            is_right = len(history.entries) < len(history.lines)
        if not is_right:
            self._write(JOURNAL, history.to_bytes())

    def _description(self, *, replace: bool) -> None:
        """The marker, the assets that it lists, and the settings."""
        folder, copy = self._folder, self._copy
        if copy.sealed(MARKER) and (replace or not compare.marked_id(folder)):
            self._write(MARKER, copy.read(MARKER))
        with contextlib.suppress(Damaged):
            for name, checksum in folder.read_marker()["assets"].items():
                path = f"{ASSETS}/{name}"
                if (
                    not is_plain(name)
                    or files.checksum(compare.read(folder.path / path)) == checksum
                ):
                    continue
                if files.checksum(content := copy.read(path)) == checksum:
                    self._write(path, content)
        ours, theirs = compare.read(folder.settings), copy.read(SETTINGS)
        lacking = replace or theirs.startswith(ours) or not settings_are_sound(ours, edited=True)
        if lacking and ours != theirs and settings_are_sound(theirs):
            self._write(SETTINGS, theirs)

    def _curve(self, local: Local, history: History) -> None:
        copy, ours, seal = self._copy, local.curve, self._copy.seal
        stamp, theirs_until = copy.listing.get(CURVE), copy.rows_until(history)
        if not stamp or (seal.fits(ours) and seal.step >= theirs_until):
            return
        # The folder's rows may be of steps that the run has since undone elsewhere.
        last = local.history.entries[-1:]
        undone = history.undone_to(history.entries.index(last[0]) + 1) if last else NO_LIMIT
        saved = map(history.valid_until, local.catalog.manifests.values())
        if (ours_until := max([undone, *saved])) < theirs_until:
            ours = curves.until(ours, ours_until)
        merged = curves.merge(ours, copy.curve(), theirs_until, seal, history)
        if curves.rows_of(merged) != curves.rows_of(local.curve) or (
            seal.fits(merged) and not seal.fits(local.curve)
        ):
            self._write(CURVE, merged)

    def _checkpoints(self, local: Local, history: History) -> None:
        """Repair the folder's own, and add those that its rotation would have kept."""
        copy, catalog = self._copy, local.catalog
        ours = {k: m for k, m in catalog.manifests.items() if history.stands(m)}
        overtaken = (m for m in catalog.manifests.values() if not history.abandons(m))
        catalog.set_aside({m.name for m in overtaken} - ours.keys(), "later")
        whole = Checkpoints(manifest for manifest in ours.values() if self._complete(manifest))
        theirs = Checkpoints(filter(history.stands, copy.manifests.values()))
        keep = catalog.keep if ours else None
        while True:
            both = Checkpoints([*theirs.manifests.values(), *whole.manifests.values()])
            wanted = both.retained(keep or max(len(both.states()), 1))
            wanted += filter(None, map(theirs.manifests.get, (*ours, *catalog.unreadable)))
            # Newest first, so that a folder that runs out of room has the one that matters.
            missing = {m.name: m for m in wanted if m.name not in whole.manifests}.values()
            if not missing:
                break
            for manifest in sorted(missing, key=lambda m: (-m.step, m.kind)):
                del theirs.manifests[manifest.name]  # if it is damaged, an older one is wanted
                if self._complete(manifest):
                    self._write(f"{CHECKPOINTS}/{manifest.name}", manifest.to_bytes())
                    whole.manifests[manifest.name] = manifest
        for name, problem in copy.unreadable.items():
            if name not in whole.manifests:
                copy.warn(f"{problem}, so that checkpoint cannot be fetched.")

    def _complete(self, manifest: Manifest) -> bool:
        """Fetch the files of a checkpoint that are not whole here. False if some are nowhere."""
        try:
            for name, file in manifest.files.items():
                if not self._has(name, file):
                    self._write(f"{CHECKPOINTS}/{name}", self._copy.tensor_blocks(name, file))
        except Damaged as damage:
            if manifest == self._copy.manifests.get(manifest.name):
                self._copy.warn(f"{damage}, so {manifest.name} cannot be fetched.")
            return False
        return True

    def _has(self, name: str, file: File) -> bool:
        path = f"{CHECKPOINTS}/{name}"
        stamp = local_stamp(self._folder.path / path)
        if stamp and self._record.here.get(path) != stamp:
            try:
                check_file(self._folder.path / path, file)
            except Damaged:
                return False
            self._record.here[path] = stamp
        return stamp is not None

    def _reports(self) -> None:
        copy = self._copy
        names = [PICTURE] if PICTURE in copy.names_in("") else []
        for folder in REPORT_FOLDERS:
            names += [f"{folder}/{name}" for name in copy.names_in(folder) if is_plain(name)]
        for name in names:
            if not (self._folder.path / name).exists():
                self._write(name, copy.store.blocks(name))

    def _write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        path = self._folder.path / name
        files.make_folder(path.parent)
        files.write(path, content)
        self.fetched.append(name)
        if stamp := local_stamp(path):
            self._record.here[name] = stamp

"""What a mirror holds, and which of it is whole. Nothing here changes it."""

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

from steadyrun.base import console
from steadyrun.errors import Damaged
from steadyrun.hooks.mirror import generation
from steadyrun.hooks.mirror.curves import Seal
from steadyrun.hooks.mirror.history import History
from steadyrun.hooks.mirror.record import Record
from steadyrun.hooks.mirror.store import NO_FILE, Stamp, Store
from steadyrun.restore import recovery
from steadyrun.store import catalog
from steadyrun.store.catalog import Checkpoints
from steadyrun.store.folder import is_own, parse_sealed, parse_toml, settings_condition
from steadyrun.store.manifest import MANIFEST_NAME, File, Manifest, step_of, verified

MARKER, SETTINGS, JOURNAL, CURVE = "run.json", "settings.toml", "journal.jsonl", "metrics.jsonl"
CHECKPOINTS, ASSETS = "checkpoints", "assets"
INDEX = f"{CHECKPOINTS}/{catalog.INDEX}"
REPORT_FOLDERS, PICTURE = ("evals", "samples"), "curves.png"

_FOLDERS = (CHECKPOINTS, ASSETS, *REPORT_FOLDERS)


class Copy(Checkpoints):
    """The mirror as of the last `survey`. A file is read again only once its stamp has changed."""

    def __init__(self, store: Store, record: Record) -> None:
        super().__init__()
        self.store, self.name, self._record = store, store.name, record
        self.listing: dict[str, Stamp] = {}
        self.unreadable: dict[str, str] = {}  # manifest name -> what is wrong
        self.index: dict[str, Any] = {}
        self.history = History()
        self._contents: dict[str, tuple[Stamp, bytes]] = {}
        self._parsed: dict[str, tuple[Stamp, Manifest]] = {}
        self._damaged: dict[str, Stamp] = {}
        self._warnings: set[str] = set()

    def survey(self) -> bool:
        """Look at the mirror again. False if it changed meanwhile, so that parts were missed."""
        listing = self.store.list("")
        for folder in (*_FOLDERS, generation.FOLDER):
            if listing.pop(folder, None):
                listing |= self.store.list(folder)
        if INDEX not in listing:
            self.store.check_present()
        self.listing, self.manifests, self.unreadable = listing, {}, {}
        self.index = self.sealed(INDEX)
        self.history = History.parse(self.read(JOURNAL))
        filled = (n for n in listing if n.startswith(generation.SPARE) and listing[n].size)
        spares = (name.removeprefix(generation.SPARE) for name in filled)
        names = {*self.names_in(CHECKPOINTS), *spares, *self.index.get("manifests", ())}
        complete = True
        for name in filter(MANIFEST_NAME.fullmatch, names):
            try:
                self.manifests[name] = self._manifest(name)
            except Damaged as damage:
                self.unreadable[name] = str(damage)
            except FileNotFoundError:
                complete = False
        self._parsed = {k: v for k, v in self._parsed.items() if k in self.manifests}
        self._record.there = {k: v for k, v in self._record.there.items() if k in listing}
        return complete

    def names_in(self, folder: str) -> list[str]:
        """The files in one of its folders."""
        paths = (name for name, stamp in self.listing.items() if stamp != NO_FILE)
        return [base for parent, base in map(posixpath.split, paths) if parent == folder]

    def warn(self, message: str) -> None:
        """Once, although both sides are looked at again and again."""
        if message not in self._warnings:
            self._warnings.add(message)
            console.warn(message)

    def read(self, name: str) -> bytes:
        """A small file, or nothing if the mirror lacks it."""
        if (stamp := self.listing.get(name, NO_FILE)) == NO_FILE:
            return b""
        if name not in self._contents or self._contents[name][0] != stamp:
            self._contents[name] = stamp, self.store.read(name)
        return self._contents[name][1]

    def curve(self) -> bytes:
        return self.store.read(CURVE) if CURVE in self.listing else b""

    def sealed(self, name: str) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        with contextlib.suppress(Damaged):
            if is_own(content := self.read(name)):
                return parse_sealed(content, f"{self.name}/{name}")
        return {}

    def note(self, name: str, stamp: Stamp, content: bytes | None = None) -> None:
        """Take in a file that was just written."""
        self.listing[name] = stamp
        if content is None:
            self._record.there[name] = stamp
        else:
            self._contents[name] = stamp, content

    def note_manifest(self, manifest: Manifest, stamp: Stamp) -> None:
        self.listing[f"{CHECKPOINTS}/{manifest.name}"] = stamp
        self.manifests[manifest.name], self._parsed[manifest.name] = manifest, (stamp, manifest)
        self.unreadable.pop(manifest.name, None)

    @property
    def run_id(self) -> str | None:
        return self.sealed(MARKER).get("id") or self.index.get("run") or self.history.run_id

    @property
    def seal(self) -> Seal:
        return Seal(*self.index["curve"]) if "curve" in self.index else self._record.curve

    @property
    def is_foreign(self) -> bool:
        """Whether it has files, and none that steadyrun sealed."""
        names = (n for n in self.listing if not n.startswith(".") and n != "lost+found")
        if not any(is_plain(posixpath.basename(name)) for name in names):
            return False
        is_marked = is_own(self.read(MARKER))
        return not (is_marked or self.manifests or self.index or self.history.entries)

    @property
    def is_vacant(self) -> bool:
        """Whether it has nothing to lose: no checkpoint ever reached it, or a false start's."""
        steps = [step_of(n) for n in (*self.manifests, *self.unreadable) if n.startswith("step")]
        if not steps and (self.index or JOURNAL not in self.listing):
            return True
        return not any(steps) and recovery.failed_at_once(self.history.entries)

    def rows_until(self, history: History) -> int:
        """The last step at which the mirror's curve is known to be that of `history`."""
        unread = (step_of(name) for name in self.unreadable if name.startswith("step"))
        by_name = (min(step, history.turned_back_to(None)) for step in unread)
        by_manifest = map(history.valid_until, self.states())
        return max(self.seal.holds_until(history), *by_name, *by_manifest, -1)

    def is_whole(self, manifest: Manifest) -> bool:
        return all(self.has(name, file) for name, file in manifest.files.items())

    def has(self, name: str, file: File) -> bool:
        """Whether a tensor file is whole. It is read unless its stamp is known."""
        stamp = self.listing.get(path := f"{CHECKPOINTS}/{name}")
        if stamp and self._record.there.get(path) == stamp:
            return True
        try:
            for _ in self.tensor_blocks(name, file):
                pass
        except Damaged:
            return False
        return True

    def tensor_blocks(self, name: str, file: File) -> Iterator[bytes]:
        """Raises `Damaged`, at the latest after the last block."""
        if not (stamp := self.listing.get(path := f"{CHECKPOINTS}/{name}")):
            raise Damaged(f"{self.name}/{path} is missing")
        if stamp.size != file.size or self._damaged.get(path) == stamp:
            raise Damaged(f"{self.name}/{path} is damaged")
        try:
            yield from verified(self.store.blocks(path), file, f"{self.name}/{path}")
        except Damaged:
            self._damaged[path] = stamp
            self._record.there.pop(path, None)
            raise
        self._record.there[path] = stamp

    def _manifest(self, name: str) -> Manifest:
        path = f"{CHECKPOINTS}/{name}"
        where = f"{self.name}/{path}"
        if path not in self.listing:
            path = generation.SPARE + name
        stamp = self.listing.get(path)
        if not stamp or (path.startswith(generation.SPARE) and not stamp.size):
            raise Damaged(f"{where} is missing")
        if name not in self._parsed or self._parsed[name][0] != stamp:
            manifest = Manifest.of(parse_sealed(self.store.read(path), where), where)
            if manifest.name != name:
                raise Damaged(f"{where} is damaged: it is a copy of {manifest.name}")
            self._parsed[name] = stamp, manifest
        return self._parsed[name][1]


def is_plain(name: str) -> bool:
    """Names come from the mirror, and must not lead outside the run."""
    return posixpath.basename(name) == name and not name.startswith(".")


def settings_are_sound(content: bytes, *, edited: bool = False) -> bool:
    """Only the folder's own may have been `edited`."""
    condition = settings_condition(content)
    if condition == "damaged" or (condition == "edited" and not edited):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        return bool(parse_toml(content))
    return False

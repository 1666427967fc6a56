"""The right to change a mirror, on stores that have no locks.

Each start makes a folder `.mirror/NUMBER-ID` with a higher number than any there, and then removes
the older ones. A change is staged in the writer's own folder, the numbers are checked, and only
then is it moved into place. A trainer that was frozen after its check finds its staged file gone.
"""

import contextlib
import posixpath
import re
import secrets
from collections.abc import Iterable

from steadyrun.hooks.mirror.store import NO_ROOM, Bucket, Drive, Stamp, Store
from steadyrun.store.folder import new_id
from steadyrun.store.manifest import DATA_NAME, MANIFEST_NAME

FOLDER = ".mirror"
SPARE = f"{FOLDER}/spare-"  # followed by a manifest's name; see `Generation.remove`

_NAME = re.compile(rf"{re.escape(FOLDER)}/(\d{{8,}})-[0-9a-f]+")


class Replaced(Exception):
    """A later start has taken the mirror over."""


class Unclaimed(Exception):
    """The mirror has lost this generation's folder, and shows no later one."""


class Generation:
    def __init__(self, store: Store) -> None:
        """Take the mirror over."""
        self._store = store
        store.make_folder(FOLDER)
        older = self._generations()
        number = max((int(match[1]) for match in map(_NAME.match, older) if match), default=0) + 1
        self._folder = f"{FOLDER}/{number:08}-{new_id()}"
        try:
            store.make_folder(self._folder)
        except OSError as error:
            if error.errno not in NO_ROOM or not older:
                raise
            store.move(older[-1], self._folder)  # only its holder may make room on a full drive
            for name in store.list(self._folder):
                store.delete(name)
        if not isinstance(store, Drive):  # where an empty folder may not exist
            store.create(f"{self._folder}/claim", [b"steadyrun\n"])
        for folder in self._generations():
            if folder < self._folder:
                store.delete_folder(folder)
        self._threatened = {name for name in store.list(FOLDER) if name.startswith(SPARE)}

    def check(self) -> None:
        generations = self._generations()
        if generations and generations[-1] > self._folder:
            raise Replaced
        if self._folder not in generations:
            self._store.check_present()
            raise Unclaimed

    def put(self, name: str, chunks: Iterable[bytes]) -> Stamp:
        """The file appears whole, or not at all."""
        store, (folder, base) = self._store, posixpath.split(name)
        if isinstance(store, Bucket) and DATA_NAME.fullmatch(base):
            self.check()
            store.create(name, chunks)  # a late one does no harm: its name stands for its bytes
            return store.stamp(name)
        if (spare := SPARE + base) in self._threatened and name != spare:
            self.put(spare, chunks := list(chunks))
        staged = self._staging_name()
        try:
            store.create(staged, chunks)
            self.check()
            store.make_folder(folder)
            store.move(staged, name)
        except BaseException:
            with contextlib.suppress(Exception):
                store.delete(staged)
            raise
        return store.stamp(name)

    def append(self, name: str, content: bytes) -> Stamp | None:
        """Add to a file that this generation has put. None if the store cannot do that.

        A late addition goes to the old file, as the next generation begins by putting its own.
        """
        if not isinstance(self._store, Drive):
            return None
        self._store.append(name, content, self.check)
        return self._store.stamp(name)

    def remove(self, name: str) -> None:
        """Without a rename, a deletion cannot be staged, and one may still land after a takeover.

        That matters for a manifest alone, whose name a later start may use again. So its deletion
        is announced by an empty spare, which a later start finds and keeps a second copy in.
        """
        store, base = self._store, posixpath.basename(name)
        self.check()
        if isinstance(store, Drive):
            store.move(name, staged := self._staging_name())
            store.delete(staged)
        elif MANIFEST_NAME.fullmatch(base):
            self.put(spare := SPARE + base, [])
            store.delete(name)
            self.check()
            if spare not in self._threatened:
                store.delete(spare)
        else:
            store.delete(name)

    def _generations(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self._store.list(FOLDER)))

    def _staging_name(self) -> str:
        return f"{self._folder}/{secrets.token_hex(6)}"

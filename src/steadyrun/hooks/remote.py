"""A copy of a run folder on any file system that fsspec knows."""

import contextlib
import posixpath
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from steadyrun.base import console, files
from steadyrun.control.journal import TURNS, Entry
from steadyrun.errors import BadInput, require
from steadyrun.store.catalog import INDEX, CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import DATA_NAME, MANIFEST_NAME

_CHECKPOINTS = "checkpoints"
_FOLDERS = ("assets", "evals", "samples")
_FILES = ("run.json", "settings.toml", "metrics.jsonl", "curves.png")
_JOURNAL = "journal.jsonl"
_INDEX = f"{_CHECKPOINTS}/{INDEX}"
_FETCHING = ".fetching"  # is in the folder while a fetch is incomplete
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*")


def redacted(text: object) -> str:
    return _SECRETS.sub("", str(text))


class Remote:
    """Its methods raise whatever the file system's client does."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.name = redacted(url)
        fsspec = require("fsspec", "mirror")
        if url.startswith(("s3://", "s3a://")):
            require("s3fs", "s3")
        try:
            self._fs, root = fsspec.core.url_to_fs(url, **{"skip_instance_cache": True, **options})
        except (ValueError, ImportError) as error:
            raise BadInput(f"Cannot use the mirror {self.name}: {redacted(error)}") from None
        self._root: str = root.rstrip("/")
        self._is_bucket: bool = self._fs.async_impl
        self._sent: dict[str, object] = {}
        self._journal_lock = threading.Lock()

    def listing(self) -> dict[str, int]:
        """The size of each file. Raises unless the drive or bucket is really there."""
        self._fs.invalidate_cache()
        if not (found := self._list(self._root)):
            self._check_holder()
        for inner in (_CHECKPOINTS, *_FOLDERS):
            found += self._list(self._path(inner))
        return {posixpath.relpath(info["name"], self._root): info["size"] for info in found}

    def _list(self, path: str) -> list[dict[str, Any]]:
        """Not `find`, to which a drive that cannot be read looks empty."""
        try:
            return [
                info for info in self._fs.ls(path, detail=True) if info["name"].rstrip("/") != path
            ]
        except FileNotFoundError:
            return []

    def _check_holder(self) -> None:
        if not self._is_bucket:
            self._fs.info(posixpath.dirname(self._root))
            return
        with contextlib.suppress(PermissionError):  # credentials may cover just our prefix
            self._fs.info(self._root.partition("/")[0])

    def check(self, folder: Folder) -> dict[str, int]:
        """The listing, after refusing a mirror that is not this run's to write."""
        if "file" in self._fs.protocol:
            here, there = folder.path.resolve(), Path(self._root).resolve()
            if here.is_relative_to(there) or there.is_relative_to(here):
                raise BadInput(f"The mirror {self.name} overlaps the run. Name another place.")
        listing = self.listing()
        visible = [name for name in listing if not posixpath.basename(name).startswith(".")]
        if visible and "run.json" not in listing:
            raise BadInput(f"The mirror {self.name} holds something that is not a run.")
        ours = _entries(_read(folder.journal))
        if _INDEX in listing and any(entry["kind"] == "began" for entry in ours):
            theirs = _entries(self._get(_JOURNAL))
            if _run_id(theirs) not in (None, _run_id(ours)):
                raise BadInput(f"The mirror {self.name} holds another run. Name another place.")
            if not needs_fetch(folder) and _is_behind(folder, ours, theirs, listing):
                raise BadInput(
                    f"The mirror {self.name} holds more of the run than {folder} does: the run has "
                    "gone on elsewhere, or the folder is an old copy. Move the folder away to "
                    "fetch the newer run, or name another mirror."
                )
        return listing

    def fetch(self, folder: Folder) -> None:
        """Fill a folder that has no checkpoint, if the mirror has one."""
        listing = self.check(folder)
        if _INDEX not in listing:
            return
        names = sorted(filter(_is_mirrored, listing), key=lambda name: name != _JOURNAL)
        console.say(f"Fetching the run from {self.name}: {console.size(sum(listing.values()))}.")
        files.write(folder.path / _FETCHING, b"")
        for name in names:
            if name == _JOURNAL and _read(folder.journal).startswith(self._get(name)):
                continue  # ours knows more
            files.make_folder((folder.path / name).parent)
            self._download(name, folder)
        (folder.path / _FETCHING).unlink()

    def mend(self, folder: Folder) -> list[str]:
        """Fetch the checkpoints' files that are damaged or missing. Returns their names."""
        there, fetched = self.check(folder), []
        # Manifests first, since they say which other files there should be.
        for find in (lambda catalog: catalog.unreadable, CheckpointCatalog.damaged_files):
            for name in (f"{_CHECKPOINTS}/{name}" for name in find(CheckpointCatalog(folder))):
                if name in there:
                    self._download(name, folder)
                    fetched.append(name)
        return fetched

    def send_journal(self, folder: Folder) -> None:
        with self._journal_lock:  # or an older upload could land after a newer one
            if (folder.marker.name in self._sent) or self._fs.exists(self._path("run.json")):
                self._send_if_changed(folder, _JOURNAL)

    def send(self, folder: Folder) -> None:
        """Copy what is new, the manifests last, and then prune."""
        there, catalog = self.listing(), CheckpointCatalog(folder)
        if not catalog.states():
            return
        self._sent = {name: mark for name, mark in self._sent.items() if name in there}
        wanted = {name: f.size for m in catalog.manifests.values() for name, f in m.files.items()}
        with contextlib.ExitStack() as stack:
            # Held open, they outlast rotation, so a slow link still gets whole checkpoints across.
            try:
                opened = {
                    name: stack.enter_context((catalog.path / name).open("rb"))
                    for name, size in wanted.items()
                    if there.get(f"{_CHECKPOINTS}/{name}") != size
                }
            except FileNotFoundError:
                if CheckpointCatalog(folder).manifests == catalog.manifests:
                    raise
                return  # a newer save has rotated it away, and will ask to be sent
            inner = (path for name in _FOLDERS for path in (folder.path / name).glob("[!.]*"))
            for name in (*_FILES, *(str(path.relative_to(folder.path)) for path in inner)):
                self._send_if_changed(folder, name)
            self.send_journal(folder)
            for name, file in opened.items():
                self._put(f"{_CHECKPOINTS}/{name}", _blocks(file))
        contents = {
            name: manifest.to_bytes() for name, manifest in sorted(catalog.manifests.items())
        }
        for name, content in {**contents, INDEX: catalog.index()}.items():
            path, mark = f"{_CHECKPOINTS}/{name}", files.checksum(content)
            if self._sent.get(path) != mark:
                self._put(path, [content])
                self._sent[path] = mark
        self._prune(there, {*wanted, *contents})

    def _prune(self, there: dict[str, int], wanted: set[str]) -> None:
        for pattern in (MANIFEST_NAME, DATA_NAME, re.compile(f"{re.escape(files.TEMPORARY)}.*")):
            for path in there:
                parent, name = posixpath.split(path)
                if parent == _CHECKPOINTS and pattern.fullmatch(name) and name not in wanted:
                    self._fs.rm_file(self._path(path))

    def _send_if_changed(self, folder: Folder, name: str) -> None:
        path = folder.path / name
        if path.is_file():
            mark = (path.stat().st_size, path.stat().st_mtime_ns)
            if self._sent.get(name) != mark:
                with path.open("rb") as file:
                    self._put(name, _blocks(file))
                self._sent[name] = mark

    def _put(self, name: str, chunks: Iterable[bytes]) -> None:
        """The file appears whole, or not at all."""
        path = self._path(name)
        if not self._is_bucket:
            self._check_holder()  # or a drive that is gone would be "created"
            self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        if "file" in self._fs.protocol:
            files.write(Path(path), chunks)
            return
        file = self._fs.open(path, "wb", autocommit=False)
        try:
            with file:
                for chunk in chunks:
                    file.write(chunk)
        except BaseException:
            file.discard()
            raise
        file.commit()

    def _download(self, name: str, folder: Folder) -> None:
        with self._fs.open(self._path(name), "rb") as source:
            files.write(folder.path / name, _blocks(source))

    def _get(self, name: str) -> bytes:
        try:
            return bytes(self._fs.cat_file(self._path(name)))
        except FileNotFoundError:
            return b""

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


def needs_fetch(folder: Folder) -> bool:
    return (folder.path / _FETCHING).exists() or not any(folder.checkpoints.glob("step-*.json"))


def _is_mirrored(name: str) -> bool:
    """Names come from the mirror, and must not lead outside the run."""
    parent, base = posixpath.split(name)
    inside = parent in (_CHECKPOINTS, *_FOLDERS) and not base.startswith(".")
    return inside or name in (*_FILES, _JOURNAL)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 22), b"")


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _entries(journal: bytes) -> list[Entry]:
    entries = []
    for line in journal.splitlines():
        with contextlib.suppress(ValueError):
            entries.append(files.unseal(line))
    return entries


def _run_id(journal: list[Entry]) -> str | None:
    return next((entry["run"] for entry in reversed(journal) if "run" in entry), None)


def _is_behind(
    folder: Folder, ours: list[Entry], theirs: list[Entry], listing: Iterable[str]
) -> bool:
    """Whether copying the folder would take something from the mirror for good."""
    if not set(map(repr, theirs)) <= set(map(repr, ours)):
        return True
    if any(entry["kind"] in (*TURNS, "damage") for entry in ours):
        return False  # it has gone back, and the mirror may not be pruned yet
    catalog = CheckpointCatalog(folder)
    return _newest(map(posixpath.basename, listing)) > _newest(
        {*catalog.manifests, *catalog.unreadable}
    )


def _newest(names: Iterable[str]) -> int:
    found = filter(None, map(MANIFEST_NAME.fullmatch, names))
    return max((int(match[2]) for match in found if match[1] == "step"), default=0)

"""What a folder remembers of its mirror, so that a start need not read every file on both sides."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from steadyrun.base import files
from steadyrun.control.journal import Journal
from steadyrun.errors import Damaged, Error
from steadyrun.hooks.mirror.curves import Seal
from steadyrun.hooks.mirror.store import Stamp
from steadyrun.store.folder import FORMAT, Folder, read_sealed, read_settings

_NAME = ".mirror.json"


@dataclass
class Record:
    """Losing it costs only time."""

    url: str | None = None  # if it holds no secret
    start: str | None = None  # the token of the start that wrote to it
    fetched: str | None = None  # the journal's checksum, until something is trained in the folder
    curve: Seal = field(default_factory=Seal)
    here: dict[str, Stamp] = field(default_factory=dict)  # of files when they were seen whole
    there: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Folder) -> "Record":
        with contextlib.suppress(Damaged, LookupError, TypeError):
            raw = read_sealed(folder.path / _NAME)
            here, there = ({k: Stamp(*v) for k, v in raw[s].items()} for s in ("here", "there"))
            return cls(raw["url"], raw["start"], raw["fetched"], Seal(*raw["curve"]), here, there)
        return cls()

    def write(self, folder: Folder) -> None:
        with contextlib.suppress(OSError):
            content = files.seal({"format": FORMAT, **vars(self)})
            files.write(folder.path / _NAME, content, durable=False)


def mirror_of(folder: Folder) -> str | None:
    """The URL of the mirror that the run's last start had, if it could be recorded."""
    with contextlib.suppress(Error):
        if url := read_settings(folder.name).get("mirror"):
            return None if url == "none" else str(url)
    record = Record.read(folder)
    with contextlib.suppress(Damaged):
        if (start := Journal(folder).last("start")) and start["token"] != record.start:
            return None
    return record.url


def local_stamp(path: Path) -> Stamp | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return Stamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
    return None

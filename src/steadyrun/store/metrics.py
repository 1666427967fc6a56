"""`metrics.jsonl`: one row per step that logged anything, in rising order. No torch."""

import json
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrun.base import console, files
from steadyrun.base.finite import finite
from steadyrun.store.folder import Folder

Row = dict[str, Any]

_BLOCK = 1 << 16
_ASIDE = "metrics.jsonl"
_EARLIER_ASIDE = 1 << 20  # bytes kept there besides the latest batch


class Appender:
    """Adds to the end of a file. What the disk refuses is kept, and written when it is back."""

    def __init__(self, path: Path, end: int = 0) -> None:
        self.path = path
        # Kept until it is synced: after a failed sync the kernel may have dropped it.
        self._tail = bytearray()
        self._start = end  # where the tail belongs
        self._written = 0  # bytes of the tail that the file has
        self._failing = self._named = False
        self._lock = threading.Lock()  # the checkpoint writer syncs from its own thread

    def append(self, content: bytes, replacing: int = 0) -> None:
        """Add `content`, in place of the last `replacing` bytes."""
        with self._lock:
            kept = len(self._tail) - replacing
            self._start += min(kept, 0)
            self._tail[max(kept, 0) :] = content
            self._written = min(self._written, max(kept, 0))
            try:
                self._flush()
            except files.Lost:
                raise
            except OSError as error:
                if not self._failing:
                    reason = error.strerror or error
                    console.warn(f"Cannot write {self.path}: {reason}. Keeping the rows in memory.")
                self._failing = True

    def sync(self) -> None:
        """Put everything on the disk, or raise `OSError`."""
        with self._lock:
            self._flush()
            end = self._start + self._written
        try:
            files.sync(self.path)
        except OSError:
            with self._lock:
                self._written = 0
            raise
        with self._lock:
            synced = min(max(end - self._start, 0), self._written)
            del self._tail[:synced]
            self._start, self._written = self._start + synced, self._written - synced
        if not self._named:
            files.sync(self.path.parent)
            self._named = True

    def _flush(self) -> None:
        offset, content = self._start + self._written, bytes(self._tail[self._written :])
        try:
            end = files.write_at(self.path, offset, content)
        except FileNotFoundError:  # a deleted tensorboard/ must not hold up every save
            files.make_folder(self.path.parent)
            end = files.write_at(self.path, offset, content)
        self._start, self._written = end - len(self._tail), len(self._tail)
        self._failing = False


class MetricsFile:
    def __init__(self, folder: Folder, step: int, last: Row) -> None:
        """Open the curve at the checkpoint of `step`, whose row is `last`; set later rows aside."""
        end, later = 0, []
        for offset, line, row in backwards(folder.metrics):
            if row and row["step"] < step:
                end = offset + len(line)
                break
            if row and row["step"] > step:
                later.append(line)
        if later:
            _set_aside(folder, b"".join(reversed(later)))
        if step and not folder.metrics.exists():
            console.warn(f"{folder.metrics} is missing. The curve begins again at step {step}.")
        self._file = Appender(folder.metrics, end)
        self._last = (-1, 0)
        self.write(last) if last else self._file.append(b"")

    def write(self, row: Row) -> None:
        """Add a row. A second row for the same step replaces the first."""
        line = encode(row)
        step, length = self._last
        self._file.append(line, replacing=length if step == row["step"] else 0)
        self._last = (row["step"], len(line))

    def sync(self) -> None:
        self._file.sync()


def _set_aside(folder: Folder, rows: bytes) -> None:
    path = folder.aside / _ASIDE
    earlier = path.read_bytes() if path.is_file() else b""
    if len(earlier) > _EARLIER_ASIDE:
        earlier = earlier[-_EARLIER_ASIDE:].partition(b"\n")[2]
    files.make_folder(folder.aside)
    files.write(path, [earlier.removesuffix(rows), rows])  # a retry brings the same rows


def encode(row: Mapping[str, Any]) -> bytes:
    return json.dumps(finite(row)).encode() + b"\n"


def decode(line: bytes) -> Row | None:
    """The row in a line, or None if the line is torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    whole = line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int)
    return row if whole else None


def read(path: Path) -> Iterator[Row]:
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(decode, file))


def backwards(path: Path) -> Iterator[tuple[int, bytes, Row | None]]:
    """Offset, line and row, from the last: a resume reads only what it undoes."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start, tail = file.seek(0, 2), b""
        while start or tail:
            cut = tail.rfind(b"\n", 0, len(tail) - 1) + 1
            if cut or not start:
                yield start + cut, tail[cut:], decode(tail[cut:])
                tail = tail[:cut]
            else:
                size = min(_BLOCK, start)
                start = file.seek(start - size)
                tail = file.read(size) + tail


def append_report(path: Path, row: Row) -> None:
    """Add a row to a file under `evals/`, after any line that a crash left torn."""
    files.make_folder(path.parent)
    end = next((offset + len(line) for offset, line, whole in backwards(path) if whole), 0)
    files.write_at(path, end, encode(row))

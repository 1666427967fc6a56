"""`metrics.jsonl`: one row per step that logged anything, in rising order. No torch."""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrun import console, files
from steadyrun.folder import Folder

Row = dict[str, Any]

_BLOCK = 1 << 16
_ASIDE = "metrics.jsonl"


class Appender:
    """Adds to the end of a file. What the disk refuses is kept, and written when it is back."""

    def __init__(self, path: Path, end: int = 0) -> None:
        self.path = path
        self._end = end
        self._pending = b""
        self._failing = False
        self._lock = threading.Lock()  # the checkpoint writer syncs from its own thread

    def append(self, content: bytes, replacing: int = 0) -> None:
        """Add `content`, in place of the last `replacing` bytes."""
        with self._lock:
            kept = len(self._pending) - replacing
            self._end += min(kept, 0)
            self._pending = self._pending[: max(kept, 0)] + content
            try:
                self._flush()
            except OSError as error:
                if not self._failing:
                    reason = error.strerror or error
                    console.warn(f"Cannot write {self.path}: {reason}. Keeping the rows in memory.")
                self._failing = True

    def sync(self) -> None:
        """Put everything on the disk, or raise `OSError`."""
        with self._lock:
            self._flush()
        files.sync(self.path)
        files.sync(self.path.parent)

    def _flush(self) -> None:
        files.write_at(self.path, self._end, self._pending)
        self._end += len(self._pending)
        self._pending, self._failing = b"", False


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
            files.make_folder(folder.aside)
            with (folder.aside / _ASIDE).open("ab") as aside:
                aside.writelines(reversed(later))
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


def finite(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN or infinity, so they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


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

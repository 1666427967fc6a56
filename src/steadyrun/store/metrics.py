"""`metrics.jsonl`: one row per step that logged anything, in rising order. No torch."""

import bisect
import itertools
import json
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadyrun.base import console, files
from steadyrun.base.finite import finite
from steadyrun.store.folder import Folder

Row = dict[str, Any]

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 24  # a longer one is damage, such as the zeros that a power cut leaves
_DEEPEST = 16
_WITNESSES = 8  # rows in a row that show that a step has been passed; one alone may be damaged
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
        end, undone = cut(folder.metrics, step)
        if later := [line for at, line in undone if at > step]:
            _set_aside(folder, b"".join(later))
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
    """The row in a line, or None if the line is torn or holds what no run writes."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not (line.endswith(b"\n") and isinstance(row, dict) and type(row.get("step")) is int):
        return None
    sound = 0 <= row["step"] < 1 << 63 and all(_is_sound(*item) for item in row.items())
    return row if sound else None


def read(path: Path) -> Iterator[Row]:
    return (row for _, row in forwards(path))


def forwards(path: Path) -> Iterator[tuple[bytes, Row]]:
    """The sound lines, each with its row."""
    if path.is_file():
        with path.open("rb") as file:
            while line := file.readline(_LONGEST_LINE):
                if row := decode(line):
                    yield line, row


def backwards(path: Path) -> Iterator[tuple[int, bytes, Row | None]]:
    """Offset, line and row, from the last: a resume reads only what it undoes."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start, held = file.seek(0, 2), b""  # `held` is the end of a line that begins earlier
        while start:
            size = min(max(_BLOCK, len(held)), start)
            start = file.seek(start - size)
            content = file.read(size) + held
            end = len(content)
            while begin := content.rfind(b"\n", 0, max(end - 1, 0)) + 1:
                yield start + begin, content[begin:end], decode(content[begin:end])
                end = begin
            held = content[:end] if end < _LONGEST_LINE else b""
        if held:
            yield 0, held, decode(held)


def last_row(path: Path) -> Row | None:
    return next((row for _, _, row in backwards(path) if row), None)


def rows_from(path: Path, step: int) -> list[Row]:
    """Those of `step` and later. The earlier ones are not read."""
    rows = (row for _, _, row in backwards(path) if row)
    return list(itertools.takewhile(lambda row: row["step"] >= step, rows))[::-1]


def cut(path: Path, step: int) -> tuple[int, list[tuple[int, bytes]]]:
    """Where the rows before `step` end, and the step and line of each row after that place."""
    tail, earlier = [], 0
    for offset, line, row in backwards(path):
        if row:
            tail.append((row["step"], offset, line))
            earlier = earlier + 1 if row["step"] < step else 0
            if earlier == _WITNESSES:
                break
    tail.reverse()
    in_order = (tail[place] for place in rising([at for at, _, _ in tail]))
    end = max((offset + len(line) for at, offset, line in in_order if at < step), default=0)
    return end, [(at, line) for at, offset, line in tail if offset >= end]


def rising(steps: Sequence[int]) -> list[int]:
    """The places of the longest rising selection. It leaves out a row whose step is damaged."""
    ends: list[int] = []  # for each length, the place at which the best selection ends
    before: list[int | None] = []
    for place, step in enumerate(steps):
        length = bisect.bisect_left(ends, step, key=steps.__getitem__)
        before.append(ends[length - 1] if length else None)
        ends[length : length + 1] = [place]
    places = ends[-1:]
    while places and (previous := before[places[-1]]) is not None:
        places.append(previous)
    return places[::-1]


def _is_sound(name: str, value: object, depth: int = 0) -> bool:
    if isinstance(value, int | float):
        return abs(value) <= sys.float_info.max
    if value is None:
        return True
    if name in ("loss", "lr") or name.endswith("/loss") or depth > _DEEPEST:
        return False
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(_is_sound("", item, depth + 1) for item in inner)


def append_report(path: Path, row: Row) -> None:
    """Add a row to a file under `evals/`, after any line that a crash left torn."""
    files.make_folder(path.parent)
    end = next((offset + len(line) for offset, line, whole in backwards(path) if whole), 0)
    files.write_at(path, end, encode(row))

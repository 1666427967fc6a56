"""The curve again, as TensorBoard event files.

TensorBoard's own writer can only append, which would show a step twice after a resume. These
files are cut into short spans, and on resume the last is made again from `metrics.jsonl`.
"""

import io
import re
import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from steadyrun.base import files
from steadyrun.store import metrics
from steadyrun.store.folder import Folder

_ROWS_PER_FILE = 2000
_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.steadyrun\.\d+")


class TensorBoardWriter:
    def __init__(self, folder: Folder, step: int) -> None:
        """Open the files at `step`, where `metrics.jsonl` must already end."""
        self._path = folder.tensorboard
        self._file: metrics.Appender | None = None
        self._rows = 0
        self._last: metrics.Row = {}
        files.make_folder(self._path)
        spans = {
            p: int(match[1]) for p in self._path.iterdir() if (match := _NAME.fullmatch(p.name))
        }
        first = max((start for start in spans.values() if start <= step), default=0)
        rows = metrics.rows_from(folder.metrics, first)
        for path, start in spans.items():
            if start >= first:
                path.unlink()
        for row in rows:
            self.write(row)

    def write(self, row: metrics.Row) -> None:
        """Add the numbers of a row that are new for its step."""
        step, events = row["step"], []
        written = self._last if self._last.get("step") == step else {}
        if self._file is None or (self._rows >= _ROWS_PER_FILE and not written and self._synced()):
            # A new name for each start, or a live TensorBoard would read on from its old offset.
            name = f"events.out.tfevents.{step:012}.steadyrun.{time.time_ns()}"
            self._file, self._rows = metrics.Appender(self._path / name), 0
            events.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        events.append(event := Event(wall_time=time.time(), step=step))
        for tag, value in row.items():
            if tag != "step" and tag not in written and isinstance(value, int | float):
                event.summary.value.add(tag=tag, simple_value=value)
        self._file.append(_records([event.SerializeToString() for event in events]))
        self._rows += 1
        self._last = dict(row)

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def _synced(self) -> bool:
        """A file is left behind only once the disk has all of it."""
        try:
            self.sync()
        except OSError:
            return False
        return True


def _records(payloads: list[bytes]) -> bytes:
    writer = RecordWriter(buffer := io.BytesIO())
    for payload in payloads:
        writer.write(payload)
    return buffer.getvalue()

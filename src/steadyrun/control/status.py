"""How a run is doing, from a small file that its trainer rewrites every second."""

import contextlib
import json
import os
import shutil
import socket
import time
from dataclasses import dataclass, field, fields, replace
from operator import itemgetter
from typing import Any, Literal, get_args

from steadyrun.base import files
from steadyrun.control import lock
from steadyrun.control.inbox import Inbox
from steadyrun.errors import Error
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder, Location

State = Literal["running", "paused", "finished", "stopped", "failed", "dead"]

DISK = "waiting for the disk"

_SILENT_SECONDS = 30.0  # then a trainer that no lock vouches for counts as dead


@dataclass(frozen=True, kw_only=True)
class Status:
    state: State = "dead"
    step: int = 0
    steps: int | None = None
    lr: float | None = None  # of the next update; of the last once the run has finished
    loss: float | None = None
    seconds_left: float | None = None
    best: dict[str, Any] | None = None  # metric, score, step
    saved: dict[str, Any] | None = None  # step, and time in seconds since 1970
    pending: list[str] = field(default_factory=list)  # commands that have not taken effect
    message: str = ""  # why it ended, or what it waits for

    @property
    def alive(self) -> bool:
        return self.state in ("running", "paused")


@dataclass(frozen=True, kw_only=True)
class Published(Status):
    """All that a trainer tells. The rest is for `send` and the page."""

    variables: dict[str, Any] = field(default_factory=dict)  # those of a Loop that can be set


def publish(folder: Folder, current: Status, *, durable: bool = False) -> None:
    files.write(folder.status, _encoded(current), durable=durable)


def publish_on_full_disk(folder: Folder, current: Status) -> None:
    """Write over the file where it lies, which takes no new block."""
    with folder.status.open("r+b") as file:
        file.write(_encoded(current).ljust(os.fstat(file.fileno()).st_size))


def status(run: Location) -> Status:
    """The state and progress of a run. A trainer that was killed shows as "dead"."""
    folder = Folder.existing(run)
    # The lock is read first: a trainer publishes its end before it lets go.
    held, record = lock.is_held(folder), _published(folder)
    current = Status(**{f.name: record[f.name] for f in fields(Status) if f.name in record})
    current = replace(current, pending=[*current.pending, *map(str, Inbox(folder).waiting())])
    if current.alive and not current.message and _is_full(folder):
        current = replace(current, message=f"{DISK}: it is full")
    if held:
        return current if record else replace(current, state="running", message="starting")
    # Locks do not always cross machines, so a recent word from another one is believed.
    unseen = held is None or record.get("host") != socket.gethostname()
    recent = abs(time.time() - record.get("time", 0)) < _SILENT_SECONDS
    believed = (unseen and recent) or lock.is_held(folder)
    if not record or (current.alive and not believed):
        return replace(
            current, state="dead", seconds_left=None, message="", **_left(folder, current)
        )
    return current


def loop_variables(folder: Folder) -> dict[str, Any]:
    """The present values of those that can be set."""
    variables = _published(folder).get("variables")
    return variables if isinstance(variables, dict) else {}


def _encoded(current: Status) -> bytes:
    return json.dumps({**vars(current), "host": socket.gethostname(), "time": time.time()}).encode()


def _is_full(folder: Folder) -> bool:
    """On a disk that copies on write, the trainer cannot even say so."""
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder.path)
        return usage.total > 0 and usage.free == 0  # some mounted drives report no size at all
    return False


def _published(folder: Folder) -> dict[str, Any]:
    """Empty if the file is missing or damaged: it is not synced, so a power cut may tear it."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(folder.status.read_bytes()):
            case {
                "step": int(),
                "steps": int() | None,
                "best": {"metric": str(), "score": _, "step": int()} | None,
                "saved": {"step": int(), "time": float() | int()} | None,
                "time": float() | int(),
            } as record if record.get("state") in get_args(State):
                return dict(record)
    return {}


def _left(folder: Folder, published: Status) -> dict[str, Any]:
    """What a killed trainer's curve and last checkpoint say. Its status may be older than both."""
    rows, bests, saved = [], [published.best], published.saved
    with contextlib.suppress(OSError):
        rows += [metrics.last_row(folder.metrics)]
    with contextlib.suppress(OSError, Error):
        newest = CheckpointCatalog(folder).state_at(None)
        loop, path = newest.state["loop"], folder.checkpoints / newest.name
        rows.append({**loop["progress"]["row"], "step": newest.step})
        if (best := loop["best"])["step"] is not None:
            metric = best["goal"].rpartition(":")[0]
            bests.append({"metric": metric, "score": best["score"], "step": best["step"]})
        saved = {"step": newest.step, "time": path.stat().st_mtime}
    row = max(filter(None, rows), key=itemgetter("step"), default={"step": published.step})
    reached = [best for best in bests if best and best["step"] <= row["step"]]
    values = {name: row[name] for name in ("step", "loss", "lr") if name in row}
    return {**values, "best": max(reached, key=itemgetter("step"), default=None), "saved": saved}

"""The files under `samples/`: `step-N*.jsonl` with a `text` on each line, or `step-N*.txt`."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from steadyrun.control.journal import Entry
from steadyrun.store import metrics
from steadyrun.store.folder import Folder
from steadyrun.store.samples import NAME

_LIMIT = 1 << 18  # bytes shown of one file


@dataclass(frozen=True, order=True)
class SampleFile:
    step: int
    changed: float
    name: str


def listing(folder: Folder, until: int, turns: Sequence[Entry]) -> list[SampleFile]:
    """Those of the surviving history up to step `until`, oldest first.

    A trainer sets samples aside when it goes back. Version 0.1.0 did not, so a file that is older
    than one of the `turns` that went back past its step is left out too.
    """
    found = []
    with contextlib.suppress(OSError), os.scandir(folder.samples) as entries:
        for entry in entries:
            match = NAME.fullmatch(entry.name)
            # A link in a run from elsewhere must not bring a private file into a report.
            if match and int(match[1]) <= until and entry.is_file(follow_symlinks=False):
                found.append(SampleFile(int(match[1]), entry.stat().st_mtime, entry.name))
    for turn in turns:
        moment = datetime.fromisoformat(turn["time"]).timestamp()
        found = [file for file in found if file.step <= turn["to"] or file.changed >= moment]
    return sorted(found)


def read(folder: Folder, sample: SampleFile) -> list[dict[str, Any]]:
    with (folder.samples / sample.name).open("rb") as file:
        content = file.read(_LIMIT)
    if sample.name.endswith(".txt"):
        return [{"text": content.decode(errors="replace")}]
    rows = map(metrics.decode, content.splitlines(keepends=True))
    return [row for row in rows if row and "text" in row]

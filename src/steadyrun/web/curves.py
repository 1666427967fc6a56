"""`metrics.jsonl` held in columns, kept up with as it changes, and thinned for drawing."""

import json
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from steadyrun.store import metrics

_BLOCK = 1 << 20
_TAIL = 512  # bytes by which a block is recognised
_FEW = 40  # so many points are drawn one by one, however close they lie
_LARGEST = 1e300  # leaves room for sums
LAST_STEP = 1 << 53  # the largest that a browser counts exactly


@dataclass(frozen=True)
class StepRange:
    """The steps to draw, and in about how many points.

    `bucket` is the least number of steps in a bucket, so that runs of any length are thinned alike.
    """

    first: float = -math.inf
    last: float = math.inf
    points: int = 1000
    bucket: int = 1


class Series:
    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")

    def cut(self, step: int) -> None:
        """Forget what came after `step`."""
        kept = bisect_right(self.steps, step)
        del self.steps[kept:], self.values[kept:]

    def thinned(self, window: StepRange) -> dict[str, list[float]]:
        """Steps and values; if there are too many, the mean, low and high of each bucket."""
        # One more on each side, so that a line runs to the edge of the chart.
        start = max(bisect_left(self.steps, window.first) - 1, 0)
        end = bisect_right(self.steps, window.last) + 1
        steps = np.frombuffer(self.steps, np.int64)[start:end]
        values = np.frombuffer(self.values)[start:end]
        span = int(steps[-1] - steps[0]) + 1
        if len(steps) > window.points:
            # Edges at multiples of a power of two stay in place as the run grows.
            width = max(1 << math.ceil(math.log2(span / window.points)), window.bucket)
        elif len(steps) > _FEW and len(steps) * window.bucket > span:
            width = window.bucket
        else:
            return {"steps": steps.tolist(), "values": values.tolist()}
        edges = np.arange(steps[0] // width * width, steps[-1] + 1, width)
        starts = np.unique(np.searchsorted(steps, edges))
        ends = np.append(starts[1:], len(steps))
        return {
            "steps": ((steps[starts] + steps[ends - 1]) // 2).tolist(),
            "values": (np.add.reduceat(values, starts) / (ends - starts)).tolist(),
            "lows": np.minimum.reduceat(values, starts).tolist(),
            "highs": np.maximum.reduceat(values, starts).tolist(),
        }


class Columns:
    """One series per metric. What is not a finite number is left out."""

    def __init__(self, rows: Iterable[metrics.Row] = ()) -> None:
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.step = -1
        self.extend(rows)

    def extend(self, rows: Iterable[metrics.Row]) -> None:
        for row in rows:
            step = row.pop("step", None)
            if type(step) is not int or not self.step < step < LAST_STEP:
                continue
            self.step = step
            for name, value in row.items():
                if type(value) in (float, int) and -_LARGEST < value < _LARGEST:
                    series = self.series[name]
                    series.steps.append(step)
                    series.values.append(value)

    def cut(self, step: int) -> None:
        self.step = step
        for series in self.series.values():
            series.cut(step)

    def thinned(self, window: StepRange) -> dict[str, dict[str, list[float]]]:
        return {name: one.thinned(window) for name, one in self.series.items() if one.steps}


@dataclass(frozen=True)
class _Place:
    """The end of a block that has been read."""

    offset: int = 0
    tail: bytes = b""
    step: int = -1


class Curves:
    """Reads only what is new.

    A resume or a rewind cuts the file back, and it may have grown past its old length by the next
    look. So each read begins with the end of the last, and steps back for as long as that differs.
    """

    def __init__(self, path: Path) -> None:
        self.columns = Columns()
        self.version = 0  # rises with every change
        self._path = path
        self._places = [_Place()]

    def refresh(self, blocks: float = math.inf) -> float:
        """Read up to `blocks` megabytes. Returns the share of the file that is now known."""
        try:
            with self._path.open("rb") as file:
                while blocks > 0:
                    if not self._read_block(file):
                        return 1.0
                    blocks -= 1
                return self._places[-1].offset / max(file.seek(0, 2), self._places[-1].offset)
        except FileNotFoundError:
            while len(self._places) > 1:
                self._step_back()
            return 1.0

    def _read_block(self, file: BinaryIO) -> bool:
        while True:
            place = self._places[-1]
            file.seek(place.offset - len(place.tail))
            content = file.read(_BLOCK) + file.readline()
            if content.startswith(place.tail):
                break
            self._step_back()
        content = content[: content.rfind(b"\n") + 1]  # the last line may be half written
        if not (new := content[len(place.tail) :]):
            return False
        self.columns.extend(_rows(new))
        self._places.append(_Place(place.offset + len(new), content[-_TAIL:], self.columns.step))
        self.version += 1
        return True

    def _step_back(self) -> None:
        self._places.pop()
        self.columns.cut(self._places[-1].step)
        self.version += 1


def _rows(lines: bytes) -> Iterable[metrics.Row]:
    try:  # one call for a block is about twice as fast as one per line
        rows = json.loads(b"[" + lines[:-1].replace(b"\n", b",") + b"]")
    except ValueError:
        rows = map(metrics.decode, lines.splitlines(keepends=True))
    return (row for row in rows if isinstance(row, dict))

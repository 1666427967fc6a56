"""Join two copies of `metrics.jsonl`. Its rows have no checksums, so the mirror seals its copy."""

import io
from typing import NamedTuple

from steadyrun.base import files
from steadyrun.hooks.mirror.history import History
from steadyrun.store import metrics

Rows = dict[int, bytes]  # lines, by step


class Seal(NamedTuple):
    """Vouches for the rows up to `step`, as they were when the journal had so many `entries`."""

    step: int = -1
    entries: int = 0
    size: int = 0
    checksum: str = files.checksum(b"")

    @classmethod
    def of(cls, curve: bytes, step: int, history: History) -> "Seal":
        sealed = until(curve, step)
        return cls(step, len(history.entries), len(sealed), files.checksum(sealed))

    def fits(self, curve: bytes) -> bool:
        return files.checksum(memoryview(curve)[: self.size]) == self.checksum

    def holds_until(self, history: History) -> int:
        """The last step whose row the run cannot have written again since."""
        return min(self.step, history.undone_to(self.entries) - 1)


def until(curve: bytes, step: int) -> bytes:
    """The curve without the rows after `step`, and without a torn end."""
    end = len(curve)
    while end:
        begin = curve.rfind(b"\n", 0, end - 1) + 1
        if (row := metrics.decode(curve[begin:end])) and row["step"] <= step:
            break
        end = begin
    return curve[:end]


def rows_of(curve: bytes, after: int = -1, last: int | None = None) -> Rows:
    found = [(row["step"], line) for line in io.BytesIO(curve) if (row := metrics.decode(line))]
    in_order = (found[place] for place in metrics.rising([step for step, _ in found]))
    return {s: line for s, line in in_order if s > after and (last is None or s <= last)}


def merge(ours: bytes, theirs: bytes, theirs_until: int, seal: Seal, history: History) -> bytes:
    """Our rows, and the mirror's where ours are missing or damaged.

    The mirror's rows after the step `theirs_until` are of a history that was given up.
    """
    rows, firm_until = rows_of(ours), seal.holds_until(history)
    if seal.fits(ours):
        rows = rows_of(theirs, seal.step, theirs_until) | rows
    elif seal.fits(theirs):
        firm = rows_of(theirs[: seal.size], last=firm_until)
        if firm.keys() - rows.keys():  # so a row that only we have may be one with a damaged step
            rows = {step: line for step, line in rows.items() if step in firm or step > firm_until}
        firm = {step: line for step, line in firm.items() if not _extends(rows.get(step), line)}
        rows = rows_of(theirs, last=theirs_until) | rows | firm
    else:
        rows = rows_of(theirs, last=theirs_until) | rows
    return b"".join(rows[step] for step in sorted(rows))


def _extends(ours: bytes | None, theirs: bytes) -> bool:
    """A row is written again when more is logged at its step."""
    if ours in (None, theirs):
        return False
    new, old = (metrics.decode(line or b"") or {} for line in (ours, theirs))
    return new.items() > old.items()

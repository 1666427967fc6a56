"""Two copies of a journal, either of which may be damaged, and what they say together."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from steadyrun.base import files
from steadyrun.control.journal import TURNS, Entry, turns_since
from steadyrun.store.manifest import Manifest, step_of

NO_LIMIT = 1 << 63

_OPENING = re.compile(rb'\{"step": ')
_CLOSING = re.compile(rb', "checksum": "[0-9a-f]{16}"\}')
_LONGEST_DAMAGE = 200  # bytes that are kept of a damaged line, to mark its place


@dataclass(frozen=True)
class Line:
    text: bytes
    entry: Entry | None  # None if it is damaged


class History:
    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.lines = list(lines)
        while self.lines and not self.lines[-1].entry:  # torn, so never acknowledged
            self.lines.pop()
        self.entries = [line.entry for line in self.lines if line.entry]
        self.texts = {line.text for line in self.lines if line.entry}
        self._turns = [entry for entry in self.entries if entry["kind"] in TURNS]
        self._starts = {e["token"]: at for at, e in enumerate(self.entries) if e["kind"] == "start"}

    @classmethod
    def parse(cls, content: bytes) -> "History":
        return cls(line for raw in content.splitlines() for line in _salvage(raw.strip()))

    def to_bytes(self) -> bytes:
        return b"".join(line.text + b"\n" for line in self.lines)

    @property
    def run_id(self) -> str | None:
        return next((entry["run"] for entry in reversed(self.entries) if "run" in entry), None)

    def merge(self, ours: "History") -> "History":
        """Every whole line of both. A damaged one stays only if neither has it whole."""
        lines: list[Line] = []
        for same, theirs, mine, is_last in _align(self.lines, ours.lines):
            if same or (is_last and not _whole(theirs)):
                lines += mine or theirs
            elif is_last and not mine:
                lines += theirs
            else:
                # The side whose stretch begins with damage has the later lines.
                first, second = (mine, theirs) if theirs and not theirs[0].entry else (theirs, mine)
                lines += _whole([*first, *second]) or (mine[:1] if theirs else [])
        return History(lines)

    def has_parted_from(self, ours: "History") -> bool:
        """Whether two trainers went on from one place, each without knowing of the other."""
        for same, theirs, mine, is_last in _align(self.lines, ours.lines):
            if same or not (_whole(theirs) and _whole(mine)):
                continue
            is_damaged = not (theirs[0].entry and mine[0].entry)
            if is_damaged and not is_last:
                continue
            # A trainer writes on after its journal was cut short or deleted.
            is_hole = not mine[0].entry or not ours._starts
            suspects = mine if is_hole else [*theirs, *mine]
            if any(line.entry and _begins_start(line.entry) for line in suspects):
                return True
        return False

    def turned_back_to(self, branch: str | None) -> int:
        """The lowest step that a rollback or a rewind has gone to since `branch`."""
        return min((turn["to"] for turn in turns_since(self._turns, branch)), default=NO_LIMIT)

    def abandons(self, manifest: Manifest) -> bool:
        return self.turned_back_to(manifest.branch) < manifest.step

    def valid_until(self, manifest: Manifest) -> int:
        """The last step at which the run is still the one that led to this checkpoint.

        It leaves that path by a turn, or if a later start, having lost the checkpoint, takes a
        lasting command at an earlier step.
        """
        later = self.entries[self.next_start(manifest) :]
        changes = (e["step"] for e in later if e.get("lasting") and e.get("origin") != "hook")
        return min(manifest.step, self.turned_back_to(manifest.branch), *changes)

    def stands(self, manifest: Manifest) -> bool:
        return self.valid_until(manifest) == manifest.step

    def next_start(self, manifest: Manifest, known: int | None = None) -> int:
        """The place of the first start after the one that saved `manifest`, or of the end.

        If that one is in no entry, it counts as the last of the first `known` entries.
        """
        end = len(self.entries)
        own = [name.split("-")[1][:8] for name in manifest.files if step_of(name) == manifest.step]
        unknown = known - 1 if own and known is not None else end
        writer = max(
            (self._starts[token] for token in own if token in self._starts), default=unknown
        )
        return next((at for at in range(writer + 1, end) if _begins_start(self.entries[at])), end)

    def undone_to(self, since: int) -> int:
        """The lowest step that the run has gone on from in the entries from the place `since`."""
        going_on = (e for e in self.entries[since:] if e["kind"] in ("start", *TURNS))
        steps: list[int] = [e["step" if e["kind"] == "start" else "to"] for e in going_on]
        return min(steps, default=NO_LIMIT)


def _begins_start(entry: Entry) -> bool:
    """Changed flags are journaled just before their start."""
    return entry["kind"] == "start" or entry.get("origin") == "flag"


def _whole(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.entry]


def _align(
    theirs: list[Line], ours: list[Line]
) -> Iterator[tuple[bool, list[Line], list[Line], bool]]:
    """Stretches of both journals: whether they are equal, their lines, and whether they end it."""
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(theirs, ours, strict=False))
    common = sum(1 for _ in pairs)
    yield True, theirs[:common], ours[:common], False
    theirs, ours = theirs[common:], ours[common:]
    old, new = ([line.text for line in side] for side in (theirs, ours))
    for tag, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield tag == "equal", theirs[a:b], ours[c:d], (b, d) == (len(theirs), len(ours))


def _salvage(raw: bytes) -> Iterator[Line]:
    """The entries in a line. Damage to a line break leaves whole ones joined to something else."""
    if entry := _entry(raw):
        yield Line(raw, entry)
        return
    done = 0
    for closing in _CLOSING.finditer(raw):
        for opening in _OPENING.finditer(raw, done, closing.start()):
            if entry := _entry(text := raw[opening.start() : closing.end()]):
                if opening.start() > done + 1:
                    yield Line(raw[done : opening.start()][:_LONGEST_DAMAGE], None)
                yield Line(text, entry)
                done = closing.end()
                break
    if len(raw) > done + 1:
        yield Line(raw[done:][:_LONGEST_DAMAGE], None)


def _entry(text: bytes) -> Entry | None:
    with contextlib.suppress(ValueError):
        return files.unseal(text)
    return None

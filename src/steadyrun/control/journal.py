"""`journal.jsonl`: every start, command and decision, each with its step."""

import contextlib
import datetime
from pathlib import Path
from typing import Any

from steadyrun.base import files
from steadyrun.errors import Damaged
from steadyrun.store.folder import Folder

Entry = dict[str, Any]

TURNS = ("rollback", "rewind")  # entries after which later steps no longer count


class Journal:
    """Every rank keeps the entries in memory; the one with `writes` puts them on disk."""

    def __init__(self, folder: Folder, *, read: bool = True) -> None:
        self.writes = True
        self.entries: list[Entry] = []
        self.torn = False  # whether the last line was passed over
        self._path = folder.journal
        self._end, self._separator = 0, b""
        if read:
            with contextlib.suppress(FileNotFoundError):
                self._read(files.retry_read(Path.read_bytes, self._path))
        self._decisions = {_decision(entry) for entry in self._since_last_turn()}

    def take_over(self, read: "Journal", *, writes: bool) -> None:
        """Become, in place, the journal that rank 0 has read."""
        vars(self).update(vars(read), writes=writes)

    def append(self, kind: str, step: int, **details: Any) -> Entry:
        """Add an entry, and return once it is on the disk."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry = {"step": step, "kind": kind, "time": now, **details}
        if self.writes:
            line = self._separator + files.seal(entry)
            self._end = files.retry_write(lambda: self._write(line), f"write {self._path}")
            self._separator = b""
        self.entries.append(entry)
        if kind in TURNS:
            self._decisions.clear()
        return entry

    def decide(self, kind: str, step: int, **details: Any) -> None:
        """Add a decision, unless it was already made before a crash undid its step."""
        decision = _decision({"step": step, "kind": kind, **details})
        if decision not in self._decisions:
            self._decisions.add(decision)
            self.append(kind, step, **details)

    def note_beginning(self) -> None:
        """Record that the run has had a checkpoint, so that it can never start afresh unasked."""
        if not self.last("began"):
            self.append("began", 0)

    def last(self, *kinds: str) -> Entry | None:
        return next((entry for entry in reversed(self.entries) if entry["kind"] in kinds), None)

    @property
    def branch(self) -> str | None:
        """What a checkpoint records to say which history it belongs to."""
        turn = self.last(*TURNS)
        return turn["id"] if turn else None

    def abandons(self, step: int, branch: str | None) -> bool:
        """Whether the run went back past `step` after a checkpoint was taken there on `branch`."""
        return any(turn["to"] < step for turn in turns_since(self.entries, branch))

    def _since_last_turn(self) -> list[Entry]:
        turn = self.last(*TURNS)
        return self.entries[self.entries.index(turn) + 1 :] if turn else self.entries

    def _read(self, content: bytes) -> None:
        lines = content.splitlines(keepends=True)
        for number, line in enumerate(lines, 1):
            try:
                if text := line.strip():  # an editor may have left blank lines, or CRLF
                    self.entries.append(files.unseal(text))
            except ValueError:
                if number == len(lines):
                    self.torn = True  # by a crash, so it was never acknowledged
                    return
                raise Damaged(
                    f"Line {number} of {self._path} is damaged. Restore the file from a copy, "
                    "or delete that line to go on without what it recorded."
                ) from None
            self._end += len(line)
            self._separator = b"" if line.endswith(b"\n") else b"\n"

    def _write(self, line: bytes) -> int:
        end = files.write_at(self._path, self._end, line)
        files.sync(self._path)
        if end == len(line):
            files.sync(self._path.parent)
        return end


def turns_since(entries: list[Entry], branch: str | None) -> list[Entry]:
    """The rollbacks and rewinds after the one that began `branch`."""
    turns = [entry for entry in entries if entry["kind"] in TURNS]
    ids = [turn["id"] for turn in turns]
    return turns[ids.index(branch) + 1 :] if branch in ids else turns


def _decision(entry: Entry) -> str:
    return repr([item for item in entry.items() if item[0] != "time"])

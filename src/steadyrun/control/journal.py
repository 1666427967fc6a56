"""`journal.jsonl`: every start, command and decision, each with its step."""

import datetime
from typing import Any

from steadyrun import files
from steadyrun.errors import Damaged
from steadyrun.folder import Folder

Entry = dict[str, Any]

TURNS = ("rollback", "rewind")  # entries after which later steps no longer count


class Journal:
    """Every rank keeps the commands and turns in memory; the one with `writes` puts them on disk."""

    def __init__(self, folder: Folder) -> None:
        self.writes = True
        self.entries: list[Entry] = []
        self._path = folder.journal
        self._end = 0
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.is_file() else []
        for number, line in enumerate(lines, 1):
            try:
                entry = files.unseal(line)
            except ValueError:
                if number == len(lines):
                    break  # torn by a crash, so never acknowledged
                raise Damaged(
                    f"Line {number} of {self._path} is damaged. Restore the file from a copy, "
                    "or delete that line to go on without what it recorded."
                ) from None
            self.entries.append(entry)
            self._end += len(line)
        self._separator = (
            b"\n" if self.entries and lines[len(self.entries) - 1][-1:] != b"\n" else b""
        )
        self._decisions = {_decision(entry) for entry in self._since_last_turn()}

    def append(self, kind: str, step: int, **details: Any) -> Entry:
        """Add an entry, and return once it is on the disk."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry = {"step": step, "kind": kind, "time": now, **details}
        if self.writes:
            line = self._separator + files.seal(entry)
            files.persist(lambda: self._write(line), f"write {self._path}")
            self._end, self._separator = self._end + len(line), b""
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
        turns = [entry for entry in self.entries if entry["kind"] in TURNS]
        ids = [turn["id"] for turn in turns]
        later = turns[ids.index(branch) + 1 :] if branch in ids else turns
        return any(turn["to"] < step for turn in later)

    def _since_last_turn(self) -> list[Entry]:
        turn = self.last(*TURNS)
        return self.entries[self.entries.index(turn) + 1 :] if turn else self.entries

    def _write(self, line: bytes) -> None:
        files.write_at(self._path, self._end, line)
        files.sync(self._path)
        if self._end == 0:
            files.sync(self._path.parent)


def _decision(entry: Entry) -> str:
    return repr([item for item in entry.items() if item[0] != "time"])

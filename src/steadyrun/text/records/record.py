"""What a record is, and the account of what was left out of some or changed in them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyrun.text.records.messages import Message


@dataclass(frozen=True)
class Turn:
    message: Message
    trained: bool = False
    weight: bool = True  # False where the record itself rules the turn out

    @property
    def role(self) -> str:
        return str(self.message["role"])


@dataclass(frozen=True)
class Chat:
    turns: tuple[Turn, ...]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


@dataclass(frozen=True)
class Completion:
    """Text that goes on from a prompt, with no template around it."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Record:
    where: str
    versions: tuple[Chat | Completion, ...]  # one, or the chosen and then the rejected
    id: Any = None
    is_wanted: bool = True  # False for an answer that is labelled as a bad one


@dataclass
class RecordAccount:
    unused: list[str] = field(default_factory=list)  # fields
    # For each remark: how many records it is true of, and where the first and the last are.
    remarks: dict[str, tuple[int, str, str]] = field(default_factory=dict)

    def leave_out(self, name: str) -> None:
        if name not in self.unused:
            self.unused.append(name)

    def remark(self, where: str, remark: str) -> None:
        count, first, last = self.remarks.get(remark, (0, where, None))
        self.remarks[remark] = count + (where != last), first, where

    def lines(self, label: str) -> list[str]:
        lines = [
            f"{Path(first).name}{f' and {count - 1:,} more' if count > 1 else ''}: {remark}"
            for remark, (count, first, _) in self.remarks.items()
        ]
        names = ", ".join(f"{name!r:.40}" for name in self.unused[:20])
        more = f" and {len(self.unused) - 20:,} more" if len(self.unused) > 20 else ""
        return [*lines, f"{label}: unused fields: {names}{more}."] if names else lines


def shared_text(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (they are not paths)

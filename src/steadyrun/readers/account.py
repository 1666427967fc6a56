"""One line for each data set: how it was read, and what was left out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

_LAYOUTS_SHOWN = 3


@dataclass(frozen=True)
class Account:
    layouts: Counter[str] = field(default_factory=Counter)  # files, by how they were read
    left_out: Counter[str] = field(default_factory=Counter)  # rows, by reason

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        return cls(Counter(notes.get("detected")), Counter(notes.get("left out")))

    @property
    def notes(self) -> dict[str, Counter[str]]:
        """As a cached file keeps it."""
        return {"detected": self.layouts, "left out": self.left_out}

    def add(self, layout: str, left_out: Mapping[str, int] | None = None) -> None:
        """Enter a file that has been read to its end."""
        self.layouts[layout] += 1
        self.left_out.update(left_out)

    def describe(self, label: str, amount: str) -> str:
        common = self.layouts.most_common(_LAYOUTS_SHOWN)
        is_one = self.layouts.total() == 1
        parts = [how if is_one else f"{counted(n, 'file')} of {how}" for how, n in common]
        if others := self.layouts.total() - sum(n for _, n in common):
            parts.append(counted(others, "other file"))
        parts.append(amount)
        if reasons := [f"{counted(n, 'row')} {why}" for why, n in self.left_out.items() if n]:
            parts.append(f"left out: {', '.join(reasons)}")
        return f"{label}: {'; '.join(parts)}"


def label(paths: Sequence[str]) -> str:
    """A short name for the data set that `paths` make up."""
    return Path(paths[0]).name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""What a language model trains on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Part:
    """Text, or token ids. A long text is cut into parts anywhere, even within a word."""

    content: str | NDArray[Any]
    trained: bool = True  # False for prompts and users' turns


@dataclass(frozen=True, slots=True)
class Document:
    where: str
    parts: Iterable[Part]


@dataclass(frozen=True)
class Streamed:
    """Parts too many to hold, which are read anew at each iteration."""

    read: Callable[[], Iterator[Part]]

    def __iter__(self) -> Iterator[Part]:
        return self.read()

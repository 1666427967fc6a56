"""The flags that settle what the reader cannot tell by itself."""

import codecs
from dataclasses import dataclass

from steadyrun.base.settings import Settings, setting

SEPARATORS = {"comma": ",", "tab": "\t", "semicolon": ";", "pipe": "|", "space": " ", "line": "\n"}


def codec(encoding: str) -> str:
    """Python's name for a text encoding."""
    try:
        "a".encode(encoding, "ignore")  # not hex or idna, which are codecs too
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise ValueError("expected an encoding such as utf-8, utf-16-le or cp1252") from None


def separator_character(separator: str) -> str:
    """The character that a separator's name stands for. A line break means one cell per line."""
    character = SEPARATORS.get(separator.lower(), separator.replace("\\t", "\t"))
    if len(character) != 1 or character in '"\r\0':
        raise ValueError(f"expected one character, or one of {', '.join(SEPARATORS)}")
    return character


@dataclass(frozen=True, kw_only=True)
class Layout(Settings):
    """How the files are written. What is left open is detected."""

    encoding: str | None = setting(
        None, "encoding of files with no byte-order mark; else detected", check=codec
    )
    separator: str | None = setting(
        None,
        f"what parts a table's cells: a character, or {', '.join(SEPARATORS)}; else detected",
        check=separator_character,
    )
    header: bool | None = setting(None, "whether a table starts with column names; else detected")


@dataclass(frozen=True, kw_only=True)
class Reading(Layout):
    """How to read the data. What is left open is detected."""

    text_column: str | None = setting(
        None, "the column of text, by name or number; else detected", metavar="COLUMN"
    )

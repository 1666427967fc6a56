"""How much is read at once, and how much is refused."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from steadyrun.base.decoding import AnyPath
from steadyrun.errors import BadInput

T = TypeVar("T")

PIECE = 1 << 20  # bytes read at a time
SAMPLE = 200  # rows from which separator, header and the columns' roles are told
WHOLE = 8_000_000  # characters of a JSON document that is parsed at once

RECORD = 50_000_000  # characters in a line, a row or a JSON record
NESTING = 100  # levels of JSON
KEYS = 10_000  # different keys among the records of a JSON file
ROW_LINES = 1_000_000  # lines over which one row's quoted cells may run
COLUMNS = 100_000
BLANKS = 1_100_000  # blank rows, beyond ten for each other row; a spreadsheet may leave 2**20
UNPACKED = 256_000_000  # bytes to which even the smallest file may unpack


def too_long(where: str, what: str) -> BadInput:
    return BadInput(
        f"{where}: this {what} is longer than the limit of {RECORD:,} characters. "
        "Split it, or look for a quote or bracket that is never closed."
    )


def too_blank(where: str) -> BadInput:
    return BadInput(f"{where}: this is past the limit of {BLANKS:,} blank rows. Remove them.")


def too_packed(path: AnyPath) -> BadInput:
    return BadInput(
        f"{path} unpacks past the limit for a file of its size, or past the memory. If it really "
        "holds that much, save it as plain text, CSV or JSON Lines, with no compression."
    )


def check_unpacked(path: Path, size: int, ratio: int) -> None:
    """A file may unpack to `ratio` times its own size, and a small one to more."""
    if size > UNPACKED and size > UNPACKED + ratio * path.stat().st_size:
        raise too_packed(path)


def filled(
    path: AnyPath, rows: Iterable[tuple[int, T]], is_filled: Callable[[T], object]
) -> Iterator[tuple[int, T]]:
    """The numbered `rows` that are not blank."""
    allowed = BLANKS
    for row in rows:
        if is_filled(row[1]):
            allowed += 10
            yield row
        elif (allowed := allowed - 1) < 0:
            raise too_blank(f"{path}:{row[0]}")

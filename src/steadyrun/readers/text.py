"""A data file's text in bounded pieces, or line by line."""

from collections.abc import Iterator

from steadyrun.base import decoding
from steadyrun.base.decoding import AnyPath
from steadyrun.readers import formats, limits


def choose_encoding(path: AnyPath, given: str | None) -> str:
    """Naming an encoding declares that the file is text, whatever it looks like."""
    if given is None:
        formats.refuse_unread(path)
    return decoding.choose_encoding(path, given)


def read_text(path: AnyPath, encoding: str | None = None) -> Iterator[str]:
    return decoding.read_text(path, choose_encoding(path, encoding), limits.PIECE)


def read_lines(path: AnyPath, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line without its end, blank ones too, numbered from 1."""
    number, rest = 1, ""
    for piece in read_text(path, encoding):
        lines = piece.split("\n")
        if len(rest) + len(lines[0]) > limits.RECORD:
            raise limits.too_long(f"{path}:{number}", "line")
        lines[0] = rest + lines[0]
        rest = lines.pop()
        yield from enumerate(lines, number)
        number += len(lines)
    if rest:
        yield number, rest


def filled_lines(path: AnyPath, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without the marks that files joined end to end keep."""
    lines = ((number, line.lstrip("\ufeff")) for number, line in read_lines(path, encoding))
    return limits.filled(path, lines, str.strip)

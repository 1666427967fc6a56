"""Text in bounded pieces, or line by line."""

import codecs
import io
import itertools
from collections.abc import Iterator

from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.charsets import choose_encoding, encoding_name
from steadyrun.readers.raw import AnyPath, read_blocks


def read_text(path: AnyPath, encoding: str | None = None) -> Iterator[str]:
    """The text in pieces of about a megabyte, with no byte-order mark and "\\n" for line ends."""
    encoding = choose_encoding(path, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line, started = 1, False
    for block in itertools.chain(read_blocks(path, limits.PIECE), [b""]):
        try:
            piece = line_ends.decode(decoder.decode(block, not block), not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                before = error.object[: error.start].decode(encoding, "ignore")
                line += line_ends.decode(before, True).count("\n")
            raise BadInput(
                f"{path}:{line}: this line is not valid {encoding_name(encoding)}. "
                "Mend it, or name the file's encoding with --encoding."
            ) from None
        if not started:
            piece = piece.lstrip("\ufeff")
        if piece:
            started = True
            line += piece.count("\n")
            yield piece


def read_lines(path: AnyPath, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line without its end, blank ones too, numbered from 1."""
    number, length = 1, 0
    unfinished: list[str] = []
    for piece in read_text(path, encoding):
        first, *others = piece.split("\n")
        unfinished.append(first)
        length += len(first)
        if length > limits.RECORD:
            raise limits.too_long(f"{path}:{number}", "line")
        if others:
            last = others.pop()
            yield from enumerate(["".join(unfinished), *others], number)
            number += 1 + len(others)
            unfinished, length = [last], len(last)
    if length:
        yield number, "".join(unfinished)

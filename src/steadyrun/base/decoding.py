"""From the bytes of a file to its text: for data, prompts and settings alike."""

import codecs
import contextlib
import functools
import io
import itertools
import lzma
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from steadyrun.base import console
from steadyrun.errors import BadInput, require

AnyPath = str | os.PathLike[str]

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}

_BLOCK, _HEAD, _SAMPLE = 1 << 20, 1 << 13, 1 << 17  # bytes
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Rarer code pages are left out, because they win short samples by chance.
_ENCODINGS = (
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
    *(f"cp{number}" for number in (*range(1250, 1258), 850, 866, 874, 932, 949)),
    *("utf-8", "utf-8-sig", "iso8859-1", "iso8859-2", "iso8859-5", "koi8-r", "mac-roman"),
    *("euc_jis_2004", "gb18030", "big5hkscs"),
)

_warn_once = functools.cache(console.warn)


@contextlib.contextmanager
def open_bytes(path: AnyPath, *, unpack: bool = True) -> Iterator[IO[bytes]]:
    """Open a file, through the compression that its extension names."""
    name = COMPRESSIONS.get(Path(path).suffix.lower()) if unpack else None
    module = require(name, "zstd") if name else None
    damage = (EOFError, zlib.error, lzma.LZMAError, getattr(module, "ZstdError", EOFError))
    try:
        if not stat.S_ISREG(mode := Path(path).stat().st_mode):
            what = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise BadInput(f"{path} is {what}. Name a file, which can be read more than once.")
        with module.open(path) if module else Path(path).open("rb", 1 << 16) as file:
            yield file
    except (OSError, *damage) as error:
        if isinstance(error, OSError) and error.strerror:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        raise BadInput(
            f"{path} is damaged or cut short, or not what its extension says ({error}). "
            "Copy it again, or rename it."
        ) from None


def read_blocks(path: AnyPath, size: int = _BLOCK, *, unpack: bool = True) -> Iterator[bytes]:
    with open_bytes(path, unpack=unpack) as file:
        while block := file.read(size):
            yield block


def read_head(path: AnyPath) -> bytes:
    """Enough of the start to tell text from other things."""
    return next(read_blocks(path, _HEAD), b"")


def detect(sample: bytes) -> list[str]:
    """The likeliest encoding of `sample`, and those that come close. Empty if it is not text."""
    # chardet takes UTF-8 with one bad byte for a code page, which would garble all the rest.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    valid = sum(run.decode(errors="ignore").encode() == run for run in runs)
    if valid >= len(runs) / 5 and b"\0" not in sample:
        return ["utf-8"]
    import chardet

    found = chardet.detect_all(
        sample, True, include_encodings=_ENCODINGS, prefer_superset=True, compat_names=False
    )
    least = 0.8 * found[0]["confidence"] - 0.01  # in a table of names or prices, all are near 0
    return [each["encoding"] for each in found if each["encoding"] and each["confidence"] > least]


def choose_encoding(path: AnyPath, given: str | None = None) -> str:
    """The encoding given, unless the file has a byte-order mark; else the one detected."""
    head = read_head(path)
    leaves_order_open = given and codecs.lookup(given).name in ("utf-16", "utf-32")
    if given and not (leaves_order_open or head.startswith(_MARKS)):
        return given
    # The first byte beyond ASCII may come late, and it is the only evidence.
    blocks = itertools.dropwhile(bytes.isascii, read_blocks(path, _HEAD))
    sample = b"".join(itertools.islice(blocks, _SAMPLE // _HEAD)) or head
    if not (found := detect(sample)):
        raise BadInput(f"{path} does not look like text. If it is, give --encoding.")
    chosen = "cp1252" if "cp1252" in found else found[0]
    if chosen != found[0] and sample.decode(chosen, "ignore") != sample.decode(found[0], "ignore"):
        _warn_once(
            f"{path} is read as Windows-1252, but could be {encoding_name(found[0])}. "
            "If it is, save it as UTF-8, or give --encoding."
        )
    return chosen


def encoding_name(encoding: str) -> str:
    """A codec's name as people know it, which --encoding also accepts."""
    name = codecs.lookup(encoding).name.upper().replace("_", "-").removesuffix("-SIG")
    return re.sub(r"^CP(?=125\d)", "Windows-", name)


def read_text(path: AnyPath, encoding: str | None = None, size: int = _BLOCK) -> Iterator[str]:
    """The text in pieces of `size` bytes, with no byte-order mark and "\\n" for line ends."""
    encoding = choose_encoding(path, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    count = 0
    for block in itertools.chain(read_blocks(path, size), [b""]):
        try:
            piece = line_ends.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            # Lines are counted only now, since that takes longer than decoding.
            earlier = itertools.islice(read_text(path, encoding, size), count)
            last = line_ends.decode(error.object[: error.start].decode(encoding, "ignore"), True)
            line = 1 + sum(piece.count("\n") for piece in earlier) + last.count("\n")
            raise BadInput(
                f"{path}:{line}: this line is not valid {encoding_name(encoding)}. "
                "Mend it, or name the file's encoding with --encoding."
            ) from None
        if piece := piece if count else piece.lstrip("\ufeff"):
            count += 1
            yield piece


def cause(error: BadInput) -> str:
    """The message without its remedy, for files that --encoding does not apply to."""
    return re.split(r"\.( [A-Z]|$)", str(error))[0]

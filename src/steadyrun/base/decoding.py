"""From the bytes of a file to its text: for data, prompts and settings alike."""

import codecs
import contextlib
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

from steadyrun.errors import BadInput, require

AnyPath = str | os.PathLike[str]

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}

_BLOCK = 1 << 20
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# chardet tells languages by their letters, and would take a column of "£" for Thai.
_PLAIN = bytes(range(1, 128)) + "£€©®°‘’“”–—…\xa0".encode("cp1252")
# Rarer code pages are left out, because they win short samples by chance.
_ENCODINGS = (
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
    *(f"cp{number}" for number in (*range(1250, 1258), 850, 866, 874, 932, 949)),
    *("utf-8", "utf-8-sig", "iso8859-2", "iso8859-5", "koi8-r", "mac-roman"),
    *("euc_jis_2004", "gb18030", "big5hkscs"),
)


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
        with module.open(path) if module else Path(path).open("rb") as file:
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
    return next(read_blocks(path, 8192), b"")


def detect(sample: bytes) -> str | None:
    """The encoding of `sample`, or None if it is not text."""
    if not sample.translate(None, _PLAIN):
        return "utf-8" if sample.isascii() else "cp1252"
    import chardet

    found = chardet.detect_all(
        sample, True, max_bytes=len(sample), compat_names=False, include_encodings=_ENCODINGS
    )
    # Windows-1252 counts double: by chardet's odds alone, a table of Western names is Polish.
    best = max(found, key=lambda each: each["confidence"] * (1 + (each["encoding"] == "cp1252")))
    if (name := best["encoding"]) is None or name.startswith("utf"):
        return name
    # UTF-8 with bad bytes in it is damaged, and any code page would garble all the rest of it.
    # Code pages form UTF-8 by chance in a few characters, and hardly ever in a whole line.
    lines = [line for line in sample.splitlines() if not line.isascii()]
    sound = sum(line.decode("utf-8", "ignore").encode() == line for line in lines)
    valid = sample.decode("utf-8", "ignore")
    good, bad = len(valid) - len(valid.encode("ascii", "ignore")), len(sample) - len(valid.encode())
    return "utf-8" if good >= bad or sound >= max(3, len(lines) / 10) else name


def choose_encoding(path: AnyPath, given: str | None = None) -> str:
    """The encoding given, unless the file has a byte-order mark; else the one detected."""
    head = read_head(path)
    leaves_order_open = given and codecs.lookup(given).name in ("utf-16", "utf-32")
    if given and not (leaves_order_open or head.startswith(_MARKS)):
        return given
    # The first byte beyond ASCII may come late, and it is the only evidence.
    blocks = itertools.dropwhile(bytes.isascii, read_blocks(path, _BLOCK // 4))
    if found := detect(b"".join(itertools.islice(blocks, 2)) or head):
        return found
    raise BadInput(f"{path} does not look like text. If it is, give --encoding.")


def encoding_name(encoding: str) -> str:
    """A codec's name as people know it, which --encoding also accepts."""
    name = codecs.lookup(encoding).name.upper().replace("_", "-").removesuffix("-SIG")
    return re.sub(r"^CP(?=125\d)", "Windows-", name)


def read_text(path: AnyPath, encoding: str | None = None, size: int = _BLOCK) -> Iterator[str]:
    """The text in pieces of `size` bytes, with no byte-order mark and "\\n" for line ends."""
    encoding = choose_encoding(path, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line, started = 1, False
    for block in itertools.chain(read_blocks(path, size), [b""]):
        try:
            piece = line_ends.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "ignore")
            line += line_ends.decode(before, True).count("\n")
            raise BadInput(
                f"{path}:{line}: this line is not valid {encoding_name(encoding)}. "
                "Mend it, or name the file's encoding with --encoding."
            ) from None
        if piece := piece if started else piece.lstrip("\ufeff"):
            line, started = line + piece.count("\n"), True
            yield piece


def cause(error: BadInput) -> str:
    """The message without its remedy, for files that --encoding does not apply to."""
    return re.split(r"\.( [A-Z]|$)", str(error))[0]

"""What a file is: a format that is read, or one that is named with its remedy."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from steadyrun.base.decoding import COMPRESSIONS, AnyPath, open_bytes, read_head
from steadyrun.errors import BadInput
from steadyrun.readers import limits

Kind = Literal["text", "table", "json", "parquet", "arrow", "excel", "tokens"]

_EXTENSIONS: dict[Kind, tuple[str, ...]] = {
    "table": (".csv", ".tsv", ".tab", ".psv"),
    "json": (".json", ".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather", ".ipc"),
    "excel": (".xlsx", ".xlsm"),
    "tokens": (".npz",),
}
_KINDS = {name: kind for kind, names in _EXTENSIONS.items() for name in names}

_FIRST = 1 << 20  # bytes of a compressed file that are unpacked on trial

_AS_TEXT, _AS_TABLE = "Save it as plain text", "Save it as .xlsx or CSV"
_RENAME = "Give it the extension that says so, such as .gz or .parquet"
# What it is, the remedy, the extensions that tell it among binary files, and how it starts.
_UNREAD: tuple[tuple[str, str, str, bytes | None], ...] = (
    ("a Word document", _AS_TEXT, ".docx .doc", None),
    ("an OpenDocument text", _AS_TEXT, ".odt", None),
    ("a presentation", _AS_TEXT, ".pptx .ppt .odp", None),
    ("an EPUB e-book", f"{_AS_TEXT}, as `pandoc -t plain` does", ".epub", None),
    ("an old or binary Excel workbook", _AS_TABLE, ".xls .xlsb", None),
    ("an OpenDocument or Numbers spreadsheet", _AS_TABLE, ".ods .numbers", None),
    ("a pickle, which can run code", "Save its data as Parquet or CSV", ".pkl .pickle .pt", None),
    ("a PDF document", "Extract its text, as `pdftotext` does", "", rb"%PDF-"),
    ("an RTF document", _AS_TEXT, "", rb"\{\\rtf\d"),
    ("a NumPy array", "Save token ids with np.savez, and tables as CSV", "", rb"\x93NUMPY"),
    ("an SQLite database", "Export a table as CSV", "", rb"SQLite format 3\0"),
    ("an image", "Name a file of text", "", rb"\x89PNG|\xff\xd8\xff"),
    ("an archive", "Unpack it", ".zip .tar .tgz .7z .rar", rb"PK\x03\x04|(?s:.{257})ustar[\0 ]"),
    ("compressed", _RENAME, "", rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd"),
    ("Parquet or Arrow", _RENAME, "", rb"PAR1\x15|ARROW1\0"),
    (
        "in the sparse format of LIBSVM or libffm",
        "Save it as a table, with a column for each field (or give --encoding, if it is text)",
        "",
        rb"([-+]?[\d.]+( qid:\d+)?([ \t]+\d+(:\d+)?:[-+.\de]+)++ *\r?(\n|\Z)){2}",
    ),
)


def is_compressed(path: AnyPath) -> bool:
    return Path(path).suffix.lower() in COMPRESSIONS


def extension(path: AnyPath) -> str:
    """In lower case, and without that of a compression."""
    return Path(Path(path).stem if is_compressed(path) else path).suffix.lower()


def kind(path: AnyPath) -> Kind:
    return _KINDS.get(extension(path), "text")


def unread_format(path: AnyPath, head: bytes) -> tuple[str, str] | None:
    """What the file is and the remedy, if it is in a known format that is not read."""
    for what, remedy, extensions, start in _UNREAD:
        is_named = b"\0" in head and extension(path) in extensions.split()
        if is_named or (start and re.match(start, head)):
            return what, remedy
    return None


def refuse_unread(path: AnyPath) -> None:
    if found := unread_format(path, read_head(path)):
        raise BadInput(f"{path} is {found[0]}, and is not read as it is. {found[1]}.")


def check_file(path: Path) -> None:
    """Refuse, before any long work, what cannot be opened, is a stand-in, or would never end."""
    with open_bytes(path, unpack=False) as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is only a Git LFS pointer to the file. Run `git lfs pull`.")
    if is_compressed(path):
        with open_bytes(path) as file:
            while os.lseek(file.fileno(), 0, os.SEEK_CUR) <= _FIRST and file.read(_FIRST):
                if file.tell() > limits.UNPACKED:
                    raise limits.too_packed(path)


@contextlib.contextmanager
def open_binary(path: Path, what: str) -> Iterator[IO[bytes]]:
    """Open a file for its format's library, which may raise anything at damage."""
    with open_bytes(path) as file:
        try:
            yield file
        except BadInput:
            raise
        except MemoryError:
            raise limits.too_packed(path) from None
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            raise BadInput(f"{path} is not a whole {what} ({reason}). Save it again.") from None

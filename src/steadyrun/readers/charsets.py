"""Telling a file's encoding from its bytes."""

import codecs
import contextlib
import re

from steadyrun.errors import BadInput
from steadyrun.readers.code_pages import ASCII, guess_code_page
from steadyrun.readers.raw import AnyPath, read_blocks, read_head
from steadyrun.readers.settings import codec

# UTF-32 first: its little-endian mark starts with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_MARKS = {name: "\ufeff".encode(name) for name in (*_WIDE, "utf-8")}
_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x93NUMPY", b"\xfd7zXZ")
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_EVIDENCE = 1 << 18  # bytes from which an encoding is told


def choose_encoding(path: AnyPath, given: str | None) -> str:
    """The codec for `path`: that of its byte-order mark, else the one given, else detected."""
    try:
        given = given and codec(given)
    except ValueError as error:
        raise BadInput(f"Bad encoding (--encoding) {given!r}: {error}.") from None
    head = read_head(path)
    if marked := _marked(head):
        return marked
    if given in ("utf-16", "utf-32"):
        return f"{given}-be" if _wide(head) == f"{given}-be" else f"{given}-le"
    if given:
        return given
    if is_binary(head):
        raise BadInput(
            f"{path} does not look like text. Unpack an archive, and save a spreadsheet or a "
            "document as CSV or plain text. If it is text, give --encoding."
        )
    return _wide(head) or _narrow(path)


def encoding_name(encoding: str) -> str:
    """A codec's name as people know it, which --encoding also accepts."""
    return re.sub(r"^CP(?=125\d)", "Windows-", encoding.upper().replace("_", "-"))


def is_binary(head: bytes) -> bool:
    if _marked(head):
        return False
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return head.startswith(_SIGNATURES) or (controls > max(1, len(head) / 50) and not _wide(head))


def _marked(head: bytes) -> str | None:
    return next((name for name, mark in _MARKS.items() if head.startswith(mark)), None)


def _wide(head: bytes) -> str | None:
    """UTF-16 or UTF-32 with no mark: the reading that is printable and has the most ASCII."""
    if b"\0" not in head:
        return None
    # Text with stray zeros also reads as UTF-16, but as Chinese with hardly any ASCII.
    narrow = head.replace(b"\0", b"")
    has_strays = _is_utf8(narrow) and narrow.translate(None, _CONTROLS) == narrow
    best, best_share = None, 0.5 if has_strays else 0.005
    for name in _WIDE:
        with contextlib.suppress(UnicodeError):
            text = codecs.getincrementaldecoder(name)().decode(head)
            unprintable = sum(not (char.isprintable() or char.isspace()) for char in text)
            share = len(text.encode("ascii", "ignore")) / max(len(text), 1)
            if unprintable <= len(text) / 100 and share > best_share:
                best, best_share = name, share
    return best


def _narrow(path: AnyPath) -> str:
    """UTF-8 or a code page, told from the lines that are not ASCII, however late they come."""
    evidence = b""
    for block in read_blocks(path, _EVIDENCE):
        if not block.isascii():
            evidence += b"".join(line for line in block.splitlines(True) if not line.isascii())
            if len(evidence) >= _EVIDENCE:
                # End on a whole character: no encoding continues one with a space or a line end.
                evidence = evidence[: max(map(evidence.rfind, b" \r\n")) + 1] or evidence
                break
    if _is_mostly_utf8(evidence):
        return "utf-8"  # any bad byte is named when the reading gets there
    if found := guess_code_page(evidence):
        return found
    raise BadInput(
        f"{path}:{_first_line_beyond_ascii(path)}: this is not UTF-8, and its encoding is unclear. "
        "Give --encoding (such as cp1252, cp1251 or shift_jis), or save the file as UTF-8."
    )


def _is_utf8(start: bytes) -> bool:
    return "\ufffd" not in codecs.getincrementaldecoder("utf-8")("replace").decode(start)


def _is_mostly_utf8(evidence: bytes) -> bool:
    """Code pages form UTF-8 by chance in a few characters, and hardly ever in a whole line."""
    valid = evidence.decode("utf-8", "ignore")
    wrong = len(evidence) - len(valid.encode())
    if len(valid) - len(valid.encode("ascii", "ignore")) >= wrong:
        return True
    lines = evidence.splitlines(True)
    return sum(_is_utf8(line + b" ") for line in lines) >= max(3, len(lines) / 10)


def _first_line_beyond_ascii(path: AnyPath) -> int:
    line = 1
    for block in read_blocks(path, _EVIDENCE):
        rest = block.lstrip(ASCII)
        line += block.count(b"\n", 0, len(block) - len(rest))
        if rest:
            break
    return line

"""Telling a file's encoding from its bytes."""

import codecs
import contextlib
import re

from steadyrun.errors import BadInput
from steadyrun.recipes.reading.raw import AnyPath, read_blocks, read_head
from steadyrun.recipes.reading.settings import codec

# UTF-32 first: its little-endian mark starts with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_MARKS = {name: "\ufeff".encode(name) for name in (*_WIDE, "utf-8")}
_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x93NUMPY", b"\xfd7zXZ")
_CONTROLS = bytes(set(range(32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_ASCII = bytes(range(128))

# Rarer code pages are left out: they win short samples by chance.
_LEGACY = [
    *(f"cp{number}" for number in (*range(1250, 1258), 850, 866, 874, 932, 949)),
    *("iso8859_2", "iso8859_5", "koi8_r", "mac_roman", "euc_jp", "gb18030", "big5"),
]
_LEAST_EVIDENCE = 24  # bytes beyond ASCII, without which no code page is told from another
_MOST_EVIDENCE = 1 << 18

# What other code pages look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4,}"  # a word of accents alone
    r"|[^\0-\x7f\xa0‘’“”«»–—…•·]{5,}"
    r"|(?<=[a-z])[À-ÖØ-ÞŠŒŽŸ]"  # a capital within a word
    r"|(?<=[A-Za-z])[¡-¬¯-³µ¶¸-¿ƒ†‡ˆ‰‹›˜‚„×÷](?=[A-Za-zÀ-ÿ])"  # a sign within a word
)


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
    shares = {}
    for name in _WIDE:
        with contextlib.suppress(UnicodeError):
            text = codecs.getincrementaldecoder(name)().decode(head)
            unprintable = sum(not (char.isprintable() or char.isspace()) for char in text)
            plain = len(text.encode("ascii", "ignore"))
            # One zero is a stray, unless the file is that short.
            if text and unprintable <= len(text) / 50 and plain >= min(2, len(text)):
                shares[name] = plain / len(text)
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] >= 0.02 else None


def _narrow(path: AnyPath) -> str:
    """UTF-8 or a code page, told from the lines that are not ASCII, however late they come."""
    evidence, complete = b"", True
    for block in read_blocks(path):
        if not block.isascii():
            evidence += b"".join(line for line in block.splitlines(True) if not line.isascii())
            if len(evidence) >= _MOST_EVIDENCE:
                complete = False
                break
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(evidence, complete)
    valid = text.encode("utf-8", "ignore").decode()
    wrong = len(text) - len(valid)
    # Code pages seldom form UTF-8 by chance. A UTF-8 file's bad bytes are named as it is read.
    if len(valid) - len(valid.encode("ascii", "ignore")) >= wrong:
        return "utf-8"
    return _code_page(path, evidence if complete else evidence.rstrip(bytes(range(128, 256))))


def _code_page(path: AnyPath, evidence: bytes) -> str:
    beyond_ascii = len(evidence.translate(None, _ASCII))
    with contextlib.suppress(UnicodeError):
        odd = sum(map(len, _NOT_WESTERN.findall(evidence.decode("cp1252"))))
        if odd <= beyond_ascii / 10:
            return "cp1252"

    from charset_normalizer import from_bytes

    best = from_bytes(evidence, cp_isolation=_LEGACY, preemptive_behaviour=False).best()
    if best and "cp1252" in best.could_be_from_charset:
        return "cp1252"
    if best and beyond_ascii >= _LEAST_EVIDENCE:
        return codec(best.encoding)
    raise BadInput(
        f"{path}:{_first_line_beyond_ascii(path)}: this is not UTF-8, and its encoding is unclear. "
        "Give --encoding (such as cp1252, cp1251 or shift_jis), or save the file as UTF-8."
    )


def _first_line_beyond_ascii(path: AnyPath) -> int:
    line = 1
    for block in read_blocks(path):
        rest = block.lstrip(_ASCII)
        line += block.count(b"\n", 0, len(block) - len(rest))
        if rest:
            break
    return line

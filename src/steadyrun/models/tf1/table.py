"""The two encodings in a checkpoint's index: a LevelDB table whose values are protocol buffers.

Every length is checked against the bytes that exist. Malformed input raises `ValueError`.
"""

from collections import defaultdict
from collections.abc import Iterator

from steadyrun.errors import require

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_LONGEST_KEY = 1024  # keys share prefixes, so a small file could otherwise spell enormous ones
_FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type


def checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as LevelDB and TensorFlow store it."""
    crc: int = require("google_crc32c", "tf1").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_table(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of a table, in order."""
    if len(table) < _FOOTER_BYTES or not table.endswith(_MAGIC):
        raise ValueError("its index is cut short, or is not TensorFlow's")
    footer = _Cursor(table[-_FOOTER_BYTES:])
    footer.span()  # of the filter block, which checkpoints leave empty
    end = 0
    for _, pointer in _read_block(table, *footer.span()):
        start, length = _Cursor(pointer).span()
        if start < end:
            raise ValueError("blocks of its index overlap")
        end = start + length
        yield from _read_block(table, start, length)


class Message:
    """A protocol buffer, read by field number. Absent fields are zero or empty."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._strings: defaultdict[int, list[bytes]] = defaultdict(list)
        cursor = _Cursor(data)
        while cursor.remaining:
            field, wire_type = divmod(cursor.varint(), 8)
            if wire_type == 0:
                self._numbers[field] = cursor.varint()
            elif wire_type == 2:
                self._strings[field].append(cursor.take(cursor.varint()))
            elif wire_type in _FIXED_WIDTHS:
                self._numbers[field] = cursor.fixed(_FIXED_WIDTHS[wire_type])
            else:
                raise ValueError("an entry of its index is malformed")

    def number(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def messages(self, field: int) -> list["Message"]:
        return [Message(data) for data in self._strings[field]]


def _read_block(table: bytes, start: int, length: int) -> Iterator[tuple[bytes, bytes]]:
    stored = _Cursor(table, start)
    block, compression = stored.take(length), stored.take(1)
    if stored.fixed(4) != checksum(block + compression):
        raise ValueError("its index fails its checksum")
    if compression != b"\0":
        raise ValueError("its index is compressed, which TensorFlow's never is")

    # A block ends with places to resume a search from, and their number. We read it all anyway.
    restarts = int.from_bytes(block[-4:], "little")
    cursor, key = _Cursor(block[: -4 * (restarts + 1)]), b""
    while cursor.remaining:
        shared, fresh, value_length = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + fresh > _LONGEST_KEY:
            raise ValueError("a name in its index is malformed")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(value_length)


class _Cursor:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self._data, self._position = data, position

    @property
    def remaining(self) -> int:
        return len(self._data) - self._position

    def take(self, count: int) -> bytes:
        if count > self.remaining:
            raise ValueError("its index is cut short")
        self._position += count
        return self._data[self._position - count : self._position]

    def fixed(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.fixed(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number in its index has no end")

    def span(self) -> tuple[int, int]:
        return self.varint(), self.varint()

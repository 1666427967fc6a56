"""Rows converted once into a file of records, and read from it through a memory map. No torch."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from steadyrun import readers
from steadyrun.base import cache, console, files, seeds
from steadyrun.base.settings import pick
from steadyrun.errors import BadInput
from steadyrun.readers.account import counted
from steadyrun.recipes.ctr.columns import Columns, Records, open_table, read_records
from steadyrun.recipes.ctr.settings import Format

_VERSION = 1  # raise it when a cell gets another meaning
_LENGTH = 3  # the last bytes of the file give the length of the footer before them


@dataclass(frozen=True, eq=False)
class Clicks:
    """The records of a file, without those at the sorted positions `held`."""

    path: Path
    record: np.dtype[np.void]
    checksum: str
    count: int  # of records in the file
    held: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    only_held: bool = False

    @property
    def fingerprint(self) -> str:
        return f"{self.checksum}-{len(self.held)}-{self.only_held:d}"

    def __len__(self) -> int:
        return len(self.held) if self.only_held else self.count - len(self.held)

    def __getitem__(self, index: int) -> np.void:
        record: np.void = self.__getitems__([index])[0]
        return record

    def __getitems__(self, indices: Sequence[int]) -> Records:
        at = np.asarray(indices, np.int64)
        at = self.held[at] if self.only_held else at + self._kept_before.searchsorted(at, "right")
        records: Records = self._records[at]
        return records

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the file itself, instead of being sent all of it."""
        return {name: value for name, value in vars(self).items() if name != "_records"}

    def split(self, count: int) -> tuple["Clicks", "Clicks"]:
        """Hold out one row from each of `count` equal stretches, however the file is sorted."""
        edges = [stretch * len(self) // count for stretch in range(count + 1)]
        held = [edges[n] + seeds.key(n) % (edges[n + 1] - edges[n]) for n in range(count)]
        kept = dataclasses.replace(self, held=np.array(held, np.int64))
        return kept, dataclasses.replace(kept, only_held=True)

    def sample(self, most: int) -> Records:
        """Rows from all over the file."""
        return self.__getitems__(range(0, len(self), -(-len(self) // most)))

    @functools.cached_property
    def _records(self) -> Records:
        return np.asarray(np.memmap(self.path, self.record, "r", shape=self.count))

    @functools.cached_property
    def _kept_before(self) -> NDArray[np.int64]:
        return self.held - np.arange(len(self.held))


def load_clicks(paths: Sequence[str], columns: Columns, format: Format) -> Clicks:
    """The rows of `paths`, from the cache. Of several processes, one fills it and the rest wait."""
    sources = readers.find_files(paths)
    kinds = [readers.kind(source) for source in sources]
    how = _VERSION, readers.VERSION, dataclasses.asdict(columns), pick(Format, vars(format)), kinds
    key = files.checksum(f"{readers.digest(sources)} {how}".encode())
    file, footer = cache.fetch(
        "clicks",
        key,
        lambda path: (path, _verify(path)),
        lambda path: files.write(path, _convert(sources, columns, format)),
    )
    clicks = Clicks(file, columns.record, footer["checksum"], footer["rows"])
    account = readers.Account.from_notes(footer)
    console.say(account.describe(readers.label(paths), counted(clicks.count, "row")))
    return clicks


def _convert(sources: Sequence[Path], columns: Columns, format: Format) -> Iterator[bytes]:
    checksum, count, account = xxhash.xxh3_128(), 0, readers.Account()
    with console.progress("Reading rows", None) as advance:
        for source in sources:
            table = open_table(source, format, columns.order)
            for _, records in read_records(table, columns, format):
                checksum.update(block := records.tobytes())
                yield block
                count += len(records)
                advance(len(records))
            account.add(table.description, table.left_out)
    if not count:
        raise BadInput(f"{sources[0]} holds no rows.")
    footer = {"checksum": checksum.hexdigest(), "rows": count, **account.notes}
    yield (sealed := files.seal(footer)) + len(sealed).to_bytes(_LENGTH)


def _verify(path: Path) -> dict[str, Any]:
    """The footer, if the file is there and whole."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        end = file.seek(-_LENGTH, os.SEEK_END)
        left = file.seek(max(end - int.from_bytes(file.read()), 0))
        footer, checksum = files.unseal(file.read(end - left)), xxhash.xxh3_128()
        for block in files.blocks(path):
            checksum.update(block[:left])
            left = max(left - len(block), 0)
        if checksum.hexdigest() == footer["checksum"]:
            return footer
    raise cache.Unusable(f"{path} does not read back as written. Try another STEADYRUN_CACHE.")

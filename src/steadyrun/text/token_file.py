"""A tokenised corpus in one file, which is read through a memory map.

    magic | tokens | padding | where each document ends | start and end of each prompt | footer

The footer is a sealed line of JSON, followed by its length. It comes last so that the file can be
written in one pass.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from steadyrun.base import files, heartbeat
from steadyrun.base.cache import Unusable
from steadyrun.errors import Damaged
from steadyrun.text.tokenizer import Ids, Tokenizer

Offsets = npt.NDArray[np.int64]

FORMAT = 1

_MAGIC = b"steadyrun tokens\0\0\0\0\0\0\0\0"
_OFFSET = np.dtype("<i8")
_BLOCK = 1 << 22


@dataclass(frozen=True)
class Stretch:
    """Some tokens. The offsets count from the first of them."""

    ids: Ids
    ends: list[int]  # of documents
    prompts: list[int]  # where tokens that are not trained on start and end, in turn


def is_token_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def write(
    path: Path, stretches: Iterable[Stretch], tokenizer: Tokenizer, notes: Mapping[str, Any]
) -> None:
    """Write the file in one step. `notes` is read once the stretches are used up."""
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    checksum = xxhash.xxh3_128()
    counts = dict.fromkeys(("tokens", "ends", "prompts"), 0)

    def body() -> Iterator[bytes]:
        # The offsets wait on disk: a corpus may have more documents than memory has room for.
        with (
            tempfile.TemporaryFile(dir=path.parent, prefix=files.TEMPORARY) as ends,
            tempfile.TemporaryFile(dir=path.parent, prefix=files.TEMPORARY) as prompts,
        ):
            for stretch in stretches:
                yield stretch.ids.astype(dtype).tobytes()
                ends.write((np.array(stretch.ends, _OFFSET) + counts["tokens"]).tobytes())
                prompts.write((np.array(stretch.prompts, _OFFSET) + counts["tokens"]).tobytes())
                counts["tokens"] += len(stretch.ids)
                counts["ends"] += len(stretch.ends)
                counts["prompts"] += len(stretch.prompts)
            yield bytes(-counts["tokens"] * dtype.itemsize % _OFFSET.itemsize)
            for spool in (ends, prompts):
                spool.seek(0)
                while block := spool.read(_BLOCK):
                    yield block

    def content() -> Iterator[bytes]:
        yield _MAGIC
        for chunk in body():
            checksum.update(chunk)
            yield chunk
        layout = {"format": FORMAT, "dtype": dtype.str, **counts}
        identity = {"fingerprint": checksum.hexdigest(), "tokenizer": tokenizer.fingerprint}
        footer = files.seal({**layout, **identity, "notes": dict(notes)})
        yield footer + len(footer).to_bytes(_OFFSET.itemsize, "little")

    files.write(path, content())


class TokenFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd)
            self._stamp = self._stat()
            self._map = mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ)
            length = int.from_bytes(self._map[-_OFFSET.itemsize :], "little")
            self._body_end = len(self._map) - _OFFSET.itemsize - length
            if self._body_end < len(_MAGIC) or self._map[: len(_MAGIC)] != _MAGIC:
                raise ValueError("it is cut short")
            footer = files.unseal(self._map[self._body_end : -_OFFSET.itemsize])
            if footer["format"] != FORMAT:
                raise ValueError(f"it has format {footer['format']}, not {FORMAT}")
            self.fingerprint: str = footer["fingerprint"]  # of tokens, documents and prompts alone
            self.tokenizer: str = footer["tokenizer"]
            self.notes: dict[str, Any] = footer["notes"]
            self._ids = np.frombuffer(self._map, footer["dtype"], footer["tokens"], len(_MAGIC))
            count = footer["ends"] + footer["prompts"]
            offsets = np.frombuffer(
                self._map, _OFFSET, count, self._body_end - count * _OFFSET.itemsize
            )
        except (OSError, ValueError, KeyError) as error:
            raise self._unusable(getattr(error, "strerror", error)) from None
        self.ends: Offsets = offsets[: footer["ends"]]
        self.prompts: Offsets = offsets[footer["ends"] :]

    @property
    def ids(self) -> Ids:
        """The map shows whatever is written over the file, so each use looks for that first."""
        if (stamp := self._stat()) != self._stamp:
            same_size = stamp[0] == self._stamp[0]  # reading past a new end would be fatal
            if not same_size or self._checksum() != self.fingerprint:
                raise Damaged(
                    f"{self.path} was overwritten while the run was reading it. "
                    "Put the file back as it was, and run the same command again."
                )
            self._stamp = stamp
        return self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return TokenFile, (self.path,)  # a loader's worker maps the file for itself

    def verify(self) -> "TokenFile":
        if self._checksum() != self.fingerprint:
            raise self._unusable("its checksum does not match")
        return self

    def trained(self, start: int, stop: int) -> npt.NDArray[np.bool_]:
        """Which of these tokens are outside every prompt."""
        return np.equal(self.prompts.searchsorted(np.arange(start, stop), "right") % 2, 0)

    def forget_pages(self) -> None:
        """After a long scan, so that the memory of the process does not grow with the corpus."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def _stat(self) -> tuple[int, int]:
        stat = os.fstat(self._fd)
        return stat.st_size, stat.st_ctime_ns

    def _checksum(self) -> str:
        checksum = xxhash.xxh3_128()
        for start in range(len(_MAGIC), self._body_end, _BLOCK):
            heartbeat.pulse()
            checksum.update(os.pread(self._fd, min(_BLOCK, self._body_end - start), start))
        return checksum.hexdigest()

    def _unusable(self, reason: object) -> Unusable:
        return Unusable(f"Cannot use {self.path}: {reason}. Make it again with `steadyrun encode`.")

"""A checkpoint's table of contents. Renaming it into place is the commit."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import xxhash

from steadyrun.base import files
from steadyrun.errors import Damaged
from steadyrun.store.folder import FORMAT, read_sealed

MANIFEST_NAME = re.compile(r"(step|best)-(\d{8,})\.json")
DATA_NAME = re.compile(r"\d{8,}-[0-9a-f]{9,}-[a-z]+(-rank\d+)?\.safetensors")

WEIGHT_GROUPS = ("model", "ema")

Place = tuple[str, str]  # a file, and a key inside it


@dataclass(frozen=True)
class File:
    size: int
    checksum: str


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a tensor: a base, then patches that each replace some rows."""

    start: int
    stop: int
    checksum: str  # of the rows as they are after the last patch
    base: Place | None  # None stands for zeros
    patches: tuple[Place, ...] = ()

    @property
    def files(self) -> list[str]:
        return [place[0] for place in (self.base, *self.patches) if place]


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    external: bool = False  # known by its checksums alone: the user's program supplies it

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def files(self) -> set[str]:
        return {name for piece in self.pieces for name in piece.files}


@dataclass(frozen=True)
class Manifest:
    kind: Literal["step", "best"]  # all that a run needs to go on, or weights alone
    step: int
    branch: str | None = None  # the journal's latest rollback or rewind when this was taken
    anchors: list[int] = field(default_factory=list)  # steps that a rollback may go to
    best: int | None = None  # the step of the best weights so far
    kept: bool = False  # exempt from rotation
    state: Any = None  # JSON, with references into `tensors`
    tensors: dict[str, Stored] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    format: int = FORMAT  # a copy keeps the number, as it keeps the state

    @property
    def name(self) -> str:
        return manifest_name(self.kind, self.step)

    def to_bytes(self) -> bytes:
        tensors = {
            name: {**vars(stored), "pieces": [vars(piece) for piece in stored.pieces]}
            for name, stored in self.tensors.items()
        }
        listed = {name: asdict(file) for name, file in self.files.items()}
        record = {"format": self.format, **vars(self)}
        return files.seal(record | {"tensors": tensors, "files": listed})

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return cls.of(read_sealed(path), path)

    @classmethod
    def of(cls, record: dict[str, Any], path: object) -> "Manifest":
        """The manifest in an unsealed record. `path` names it in errors."""
        try:
            record["files"] = {name: File(**file) for name, file in record["files"].items()}
            record["tensors"] = {name: _stored(**raw) for name, raw in record["tensors"].items()}
            manifest = cls(**record)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None
        for name in manifest.files:
            if not DATA_NAME.fullmatch(name):
                raise Damaged(f"{path} is damaged: {name!r} is not a file of this run")
        if not all(stored.files <= manifest.files.keys() for stored in manifest.tensors.values()):
            raise Damaged(f"{path} is damaged: a tensor is in a file that it does not list")
        return manifest


def group_of(name: str) -> str:
    """The first part of a tensor's name. In `model@2/bias`, 2 is a rank with its own copy."""
    return name.partition("/")[0].partition("@")[0]


def manifest_name(kind: str, step: int) -> str:
    return f"{kind}-{step:08}.json"


def step_of(name: str) -> int:
    """The step in the name of a manifest or a tensor file."""
    return int(name.removeprefix("step-").removeprefix("best-").replace(".", "-").partition("-")[0])


def data_name(step: int, token: str, group: str, rank: int) -> str:
    return f"{step:08}-{token}-{group}{f'-rank{rank}' if rank else ''}.safetensors"


def check_file(path: Path, expected: File) -> None:
    """Raise `Damaged` unless the file is exactly what was written."""
    try:
        size = files.retry_read(Path.stat, path).st_size
        if size != expected.size:
            raise Damaged(f"{path} is damaged: it has {size:,} bytes, not {expected.size:,}")
        if files.retry_read(files.file_checksum, path) != expected.checksum:
            raise Damaged(f"{path} is damaged: its checksum does not match")
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None


def verified(blocks: Iterable[bytes], file: File, where: object) -> Iterator[bytes]:
    """Pass `blocks` on, and raise `Damaged` after the last unless they were `file`."""
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
        yield block
    if digest.hexdigest() != file.checksum:
        raise Damaged(f"{where} is damaged")


def _stored(shape: list[int], pieces: list[dict[str, Any]], **rest: Any) -> Stored:
    return Stored(shape=tuple(shape), pieces=tuple(_piece(**piece) for piece in pieces), **rest)


def _piece(base: list[str] | None, patches: list[list[str]], **rest: Any) -> Piece:
    places = tuple((file, key) for file, key in patches)
    return Piece(base=(base[0], base[1]) if base else None, patches=places, **rest)

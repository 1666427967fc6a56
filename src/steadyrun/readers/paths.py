"""From what the user typed to a list of files."""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import xxhash

from steadyrun.base import console
from steadyrun.base.files import expanded
from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.charsets import is_binary
from steadyrun.readers.raw import AnyPath, read_blocks, read_head
from steadyrun.store.folder import holds_run

Kind = Literal["text", "table", "json", "parquet", "tokens"]

_KINDS: dict[str, Kind] = {
    ".csv": "table",
    ".tsv": "table",
    ".tab": "table",
    ".psv": "table",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npz": "tokens",
}
# What file managers and editors leave behind, beside the names that start with a dot.
_LITTER = re.compile(r"__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*|.*~", re.IGNORECASE)
_WEIGHTS = ("model.safetensors", "adapter_model.safetensors")


def named(item: str) -> tuple[str | None, str]:
    """Split `NAME=PATH`. A path that exists wins."""
    match = re.fullmatch(r"(\w[\w.-]*)=(.+)", item, re.DOTALL)
    if match is None or os.path.lexists(item):
        return None, item
    return match[1], match[2]


def extension(path: AnyPath) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def kind(path: AnyPath) -> Kind:
    return _KINDS.get(extension(path), "text")


def find_files(paths: Iterable[AnyPath]) -> list[Path]:
    """The files that `paths` name, sorted, each once. A file named outright is never skipped."""
    found: dict[Path, Path] = {}
    for item in paths:
        for file in _expand(os.fspath(item)):
            found.setdefault(file.resolve(), file)
    if not found:
        raise BadInput("No data was given. Name a file, a folder or a pattern.")
    return sorted(found.values())


def digest(files: Iterable[AnyPath]) -> str:
    """A checksum of the files' contents, in order. Names and dates do not count."""
    whole = xxhash.xxh3_128()
    for file in files:
        one = xxhash.xxh3_128()
        for block in read_blocks(file, limits.PIECE, unpack=False):
            one.update(block)
        whole.update(one.digest())
    return whole.hexdigest()


def _expand(item: str) -> list[Path]:
    if not item:
        raise BadInput("A data path is empty. Name a file, a folder or a pattern.")
    path = expanded(item)
    if not os.path.lexists(path):
        matches = _matches(path)
    elif path.is_dir():
        matches = _entries(path)
    else:
        read_head(path)  # refuses pipes and unreadable files before any long work
        return [path]

    skipped: Counter[str] = Counter()
    files = list(_walk(matches, skipped, {Path(os.path.realpath(path))}))
    counts = ", ".join(f"{count:,} {why}" for why, count in sorted(skipped.items()))
    if not files:
        note = f" (skipped: {counts})" if skipped else ""
        raise BadInput(f"{item} holds no data files{note}. Name text, CSV, JSON or Parquet files.")
    if skipped:
        console.say(f"{item}: skipped {counts} file{'s' if skipped.total() > 1 else ''}")
    return files


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally, whatever brackets their names hold.
    root = next((parent for parent in pattern.parents if os.path.lexists(parent)), Path())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not names:
        problem = "matches no file" if glob.has_magic(str(pattern)) else "does not exist"
        raise BadInput(f"{pattern} {problem}. Check the path.")

    @functools.cache
    def holder(folder: Path) -> Path | None:
        """The run or model below `root` that `folder` is in, which is skipped as a whole."""
        if folder == root:
            return None
        return holder(folder.parent) or (folder if _is_run_or_model(folder) else None)

    matches = [root / name for name in names]
    return sorted(path if path == root else holder(path.parent) or path for path in matches)


def _is_run_or_model(folder: Path) -> bool:
    """A run or an export may lie among its own data, which must read the same at each start."""
    return holds_run(folder) or any(os.path.lexists(folder / name) for name in _WEIGHTS)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise BadInput(f"Cannot read {folder}: {error.strerror}.") from None


def _walk(paths: Iterable[Path], skipped: Counter[str], seen: set[Path]) -> Iterator[Path]:
    for path in paths:
        if path.name.startswith(".") or _LITTER.fullmatch(path.name):
            skipped["hidden"] += 1
        elif not (path.is_dir() or path.is_file()):
            skipped["special"] += 1
        elif (real := path.resolve()) not in seen:  # links may form a loop
            seen.add(real)
            if path.is_dir() and _is_run_or_model(path):
                console.say(f"{path}: skipped, as it holds a run or a model")
            elif path.is_dir():
                yield from _walk(_entries(path), skipped, seen)
            elif not path.stat().st_size:
                skipped["empty"] += 1
            elif kind(path) == "text" and is_binary(read_head(path)):
                skipped["binary"] += 1
            else:
                yield path

"""From what the user typed to a list of files."""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from steadyrun.base import console
from steadyrun.base.decoding import AnyPath, detect, read_blocks, read_head
from steadyrun.base.files import expanded
from steadyrun.errors import BadInput
from steadyrun.readers import download, formats, splits
from steadyrun.store.folder import holds_run

# Hidden files, and what file managers, editors and `datasets` leave behind.
_LITTER = re.compile(
    r"(?is)\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*|.*~|cache-\w+\.arrow"
)
_WEIGHTS = ("model.safetensors", "adapter_model.safetensors")


def named(item: str) -> tuple[str | None, str]:
    """Split `NAME=PATH`. A path that exists wins."""
    match = re.fullmatch(r"(\w[\w.-]*)=(.+)", item, re.DOTALL)
    if match is None or os.path.lexists(item):
        return None, item
    return match[1], match[2]


def find_files(paths: Iterable[AnyPath]) -> list[Path]:
    """The files that `paths` name, sorted, each once. A file named outright is never skipped.

    A folder with splits stands for its training split.
    """
    found: dict[Path, Path] = {}
    for item in (os.fspath(path) for path in paths):
        for file in splits.choose(item, *_expand(item), splits.TRAIN):
            formats.check_file(file)
            found.setdefault(file.resolve(), file)
    if not found:
        raise BadInput("No data was given. Name a file, a folder or a pattern.")
    return sorted(found.values())


def scored_files(item: str) -> list[str]:
    """What to score of `item`: its validation or else its test split, if it has splits."""
    with console.quiet(True):
        folder, files = _expand(item)
    if not splits.by_split(folder, files):
        return [item]
    return list(map(str, splits.choose(item, folder, files, splits.SCORED)))


def validation_files(item: str) -> list[str]:
    """The validation split of `item`, if it is a folder with one."""
    with console.quiet(True):
        return list(map(str, splits.by_split(*_expand(item)).get("validation", ())))


def digest(files: Iterable[AnyPath]) -> str:
    """A checksum of the files' contents, in order. Names and dates do not count."""
    whole = xxhash.xxh3_128()
    for file in files:
        one = xxhash.xxh3_128()
        for block in read_blocks(file, unpack=False):
            one.update(block)
        whole.update(one.digest())
    return whole.hexdigest()


def _expand(item: str) -> tuple[Path | None, list[Path]]:
    """The folder that `item` names, if it names one, and its files."""
    if not item:
        raise BadInput("A data path is empty. Name a file, a folder or a pattern.")
    path = download.data_set(item) if item.startswith(download.SCHEME) else expanded(item)
    if not os.path.lexists(path):
        matches = _matches(path)
    elif path.is_dir():
        matches = _entries(path)
    else:
        return None, [path]

    skipped: Counter[str] = Counter()
    files = list(_walk(matches, skipped, {Path(os.path.realpath(path))}))
    counts = ", ".join(f"{count:,} {why}" for why, count in sorted(skipped.items()))
    if not files:
        for file in filter(Path.is_file, matches[:1]):
            formats.refuse_unread(file)  # names the remedy for a folder of documents
        note = f" (skipped: {counts})" if skipped else ""
        raise BadInput(f"{item} holds no data files{note}. Name text, CSV, JSON or Parquet files.")
    if skipped:
        console.say(f"{item}: skipped {counts} file{'s' if skipped.total() > 1 else ''}")
    return (path if os.path.isdir(path) else None), files  # noqa: PTH112 (a name may be too long)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally, whatever brackets their names hold.
    root = next((parent for parent in pattern.parents if os.path.lexists(parent)), Path())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not names:
        problem = "matches no file" if glob.has_magic(str(pattern)) else "does not exist"
        raise BadInput(f"{pattern} {problem}. Check the path.")

    is_whole = functools.cache(_is_run_or_model)

    def outermost(name: str) -> Path:
        """The match, or the run or model that it is in, which is skipped as a whole."""
        folders = (root / folder for folder in reversed(Path(name).parents[:-1]))
        return next(filter(is_whole, folders), root / name)

    return sorted(map(outermost, names))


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
        if _LITTER.fullmatch(path.name):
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
            elif formats.kind(path) == "text" and (what := _not_text(path)):
                skipped[what] += 1
            else:
                yield path


def _not_text(path: Path) -> str | None:
    head = read_head(path)
    if formats.unread_format(path, head):
        return formats.extension(path) or "binary"
    return None if detect(head) else "binary"

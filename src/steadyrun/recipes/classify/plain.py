"""Plain text: the label starts or ends each line, or names its file or folder. Imports no torch."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from steadyrun import readers
from steadyrun.errors import BadInput
from steadyrun.readers import limits
from steadyrun.readers.splits import split_of
from steadyrun.readers.tables.table import listed
from steadyrun.recipes.classify.example import (
    FASTTEXT,
    LABEL_NAMES,
    Example,
    are_known,
    label_key,
    mostly,
    tidy,
)
from steadyrun.recipes.classify.settings import Columns

_Split = Callable[[str], tuple[str, str]]  # a line's label and its text

# In prose a comma has a space after it, and tabs are rare.
_CELLS = re.compile(r"\S *\t\s*\S|^[^\s,;|]*[,;|]\S|\"[,;|]\S")
_BEFORE_COLON = re.compile(r"((?:[^\s:]+ +){0,3}[^\s:]+) ?:\s+(.*)")
_MARKED = re.compile(rf"{FASTTEXT}\S+")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
# Words that start sentences. "a", "i" and "it" are left out, because they do serve as labels.
_OPENERS = frozenset({
    *("the", "an", "this", "that", "these", "those", "there", "we", "they", "he", "she", "you"),
    *("my", "our", "his", "her", "i'm", "it's", "if", "but", "and"),
})  # fmt: skip
_SAMPLE = 200  # lines
_FEW_CLASSES = 10


def holds_lines(path: Path, columns: Columns) -> bool:
    """Whether the file is plain text, and no table under such a name."""
    return readers.kind(path) == "text" and not _have_cells(_sample(path, columns), columns)


def _sample(path: Path, columns: Columns, most: int = _SAMPLE) -> list[str]:
    lines = readers.filled_lines(path, columns.encoding)
    return [line for _, line in itertools.islice(lines, most)]


def _have_cells(lines: Sequence[str], columns: Columns) -> bool:
    if columns.separator is None:
        return mostly(_CELLS.search, lines)
    separator = readers.separator_character(columns.separator)
    return separator != " " and mostly(lambda line: separator in line, lines)


def from_lines(
    path: Path, columns: Columns, known: Collection[str], *, needed: bool
) -> tuple[str, list[Example], Counter[str]]:
    """The layout in words, the examples, and what was left out. A label may not be `needed`."""
    lines = list(readers.filled_lines(path, columns.encoding))
    headed = columns.header
    if headed is None:
        headed = bool(lines) and _is_header(*_first(lines[0][1]))
    if not (lines := lines[headed:]):
        return "", [], Counter()
    texts = [line for _, line in lines]
    split = _known_split(texts[:_SAMPLE], known, columns.label_first, needed=needed)
    if split is None and needed:
        split = _evident_split(path, texts, columns.label_first)
    examples = []
    for number, line in lines:
        label, text = split(line) if split else ("", line.strip())
        if split:
            refuse_several(f"{path}:{number}", line)
        examples.append(Example(f"{path}:{number}", text, tidy(label)))
    layout = "a label and a text" if split else "a text"
    if split is _last:
        layout = "a text and a label"
    return f"{layout} per line", examples, Counter({"as the header": int(headed)})


def refuse_several(where: str, line: str) -> None:
    if line.count(FASTTEXT) > 1:
        raise BadInput(
            f"{where}: this line has several labels, but a text has one class. Keep one."
        )


def _first(line: str) -> tuple[str, str]:
    first, *rest = line.split(None, 1)
    return first.rstrip(":,;") or first, "".join(rest).strip()


def _last(line: str) -> tuple[str, str]:
    *rest, last = line.rsplit(None, 1)
    return last, "".join(rest).strip()


def _colon(line: str) -> tuple[str, str]:
    match = _BEFORE_COLON.fullmatch(line.strip())
    return (match[1], match[2]) if match else ("", line.strip())


def _marked(line: str) -> tuple[str, str]:
    """fastText takes the label wherever it stands."""
    if line.lstrip().startswith(FASTTEXT):
        return _first(line)
    match = _MARKED.search(line)
    return (match[0], _MARKED.sub("", line).strip()) if match else ("", line.strip())


def _is_header(first: str, rest: str) -> bool:
    names = first.lower(), rest.lower()
    return any(a in LABEL_NAMES and b in readers.TEXT_NAMES for a, b in (names, names[::-1]))


def _labels(split: _Split, lines: Sequence[str]) -> list[str]:
    return [split(line)[0] for line in lines]


def _known_split(
    lines: Sequence[str], known: Collection[str], label_first: bool | None, *, needed: bool
) -> _Split | None:
    """What the flag, fastText's marks or the classes of a model settle."""
    if label_first is False and not needed:
        return None
    if mostly(_MARKED.search, lines):
        return _marked
    if label_first:
        return _colon if _have_long_labels(lines) else _first
    for split in (_first, _colon, _last):
        if are_known(_labels(split, lines), known):
            return split
    firsts = _labels(_first, lines)
    repeat = not known and len(set(firsts)) <= len(firsts) / 2
    return _first if repeat and mostly(lambda w: label_key(w).isdecimal(), firsts) else None


def _evident_split(path: Path, lines: Sequence[str], label_first: bool | None) -> _Split:
    firsts, lasts = (_counts(split, lines) for split in (_first, _last))
    if _have_long_labels(lines):
        return _colon
    at_start = _are_numbers(firsts) or _may_be_labels(firsts)
    at_end = 2 <= len(lasts) <= min(_FEW_CLASSES, len(lines) / 2)
    at_end = at_end and all(key[-1:].isalnum() for key in lasts)
    if label_first is False and (at_end or not at_start):
        return _last
    end_is_likelier = len(lasts) < len(firsts) or (_are_numbers(lasts) and not _are_numbers(firsts))
    if at_start and at_end and end_is_likelier:
        raise BadInput(
            f"{path}: the label may be the first word of each line, or the last. "
            "Give --label-first or --no-label-first."
        )
    if at_start or at_end:
        return _first if at_start else _last
    raise BadInput(
        f"{path}: the lines do not seem to start or end with a label. Their first words would make "
        f"{len(firsts):,} classes: {listed((word for word, _ in firsts.most_common()), 5)}. Add "
        "labels, or give a table, or a folder or file for each class. If the labels are there, "
        "give --label-first, or --no-label-first for the last word."
    )


def _counts(split: _Split, lines: Sequence[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for label, count in Counter(_labels(split, lines)).items():
        counts[label_key(label)] += count
    return counts


def _are_numbers(counts: Counter[str]) -> bool:
    return sum(n for key, n in counts.items() if _NUMBER.fullmatch(key)) >= 0.9 * counts.total()


def _may_be_labels(counts: Counter[str]) -> bool:
    """In any language, many of the words that start sentences do so only once."""
    lone = sum(count == 1 for count in counts.values())
    is_prose = len(counts) > 20 and lone > 0.3 * len(counts)
    return not is_prose and sum(counts[word] for word in _OPENERS) <= 0.15 * counts.total()


def _have_long_labels(lines: Sequence[str]) -> bool:
    """Whether lines start as "very good: ...", and not as "spam Subject: ..." or "1 Note: ..."."""
    counts = _counts(_colon, lines)
    if counts.pop("", 0) > len(lines) / 10 or _are_numbers(_counts(_first, lines)):
        return False
    endings = {key.partition(" ")[2] for key in counts}
    return len(endings) > 1 and _may_be_labels(counts)


def classes_of(
    files: Sequence[Path], columns: Columns, known: Collection[str]
) -> tuple[dict[Path, str], bool] | None:
    """Each file's class, if its folder or name gives it; and whether a file is one example."""
    if len(files) < 2 or columns.label_first or any(readers.kind(f) != "text" for f in files):
        return None
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    parts = {file: file.absolute().relative_to(root).parts for file in files}
    classes = {file: names[0] for file, names in parts.items() if len(names) > 1}
    is_nested = len(set(classes.values())) > 1
    if not is_nested:
        classes = _telling_words(files)
    names = set(classes.values())
    if len(names) < 2 or any(split_of(name) == "train" for name in names):
        return None
    are_documents = is_nested and len(classes) > len(names)
    some = list(classes)[:: len(classes) // 40 + 1]
    samples = [_sample(file, columns, 5000 // len(some)) for file in some]
    lines = [line for each in samples for line in each]
    is_one_line_each = are_documents and len(lines) <= 1.1 * len(samples)
    if not lines or mostly(_MARKED.search, lines):
        return None
    is_labelled = _have_cells(lines, columns) or _hold_labels(lines, columns, known)
    if is_labelled and not is_one_line_each:
        return None
    return classes, are_documents


def _hold_labels(lines: Sequence[str], columns: Columns, known: Collection[str]) -> bool:
    firsts, lasts = (_counts(split, lines) for split in (_first, _last))
    if _are_numbers(lasts) and len(lasts) <= _FEW_CLASSES:
        return True
    if columns.label_first is False:
        return False
    if known:
        return any(are_known(_labels(split, lines), known) for split in (_first, _colon))
    repeat = len(firsts) <= len(lines) / 2
    return _are_numbers(firsts) or (repeat and _may_be_labels(firsts)) or _have_long_labels(lines)


def _telling_words(files: Sequence[Path]) -> dict[Path, str]:
    """What tells the names apart: "pos" in reviews-pos.txt, and nothing in part-1.txt."""
    words = {file: re.split(r"[-_. ]+", file.name) for file in files}
    shared = {"txt", "gz"} | set.intersection(*map(set, words.values()))
    names = {file: " ".join(w for w in each if w not in shared) for file, each in words.items()}
    are_parts = len({re.sub(r"\d+", "", name) for name in names.values()}) == 1
    return {} if are_parts or not all(names.values()) else names


def from_class(path: Path, label: str, columns: Columns, *, whole: bool) -> list[Example]:
    """The examples in a file of one class: each line, or the `whole` of it."""
    if not whole:
        lines = readers.filled_lines(path, columns.encoding)
        return [Example(f"{path}:{number}", line.strip(), label) for number, line in lines]
    text = ""
    for piece in readers.read_text(path, columns.encoding):
        if len(text := text + piece) > limits.RECORD:
            raise limits.too_long(str(path), "text")
    return [Example(str(path), text.strip(), label)]

"""The splits of a folder laid out as on the Hugging Face hub, or by `save_to_disk`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from steadyrun.base import console
from steadyrun.errors import BadInput
from steadyrun.readers.formats import kind
from steadyrun.readers.tables.table import listed

TRAIN = ("train",)
SCORED = ("validation", "test", "train")  # in order of preference

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_PAPERS = re.compile(r"(?i)(readme|licen[cs]e|citation)(\.\w+)?|dataset_(infos?|dict)\.json")
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}")


def split_of(name: str) -> str | None:
    """The split that a word in the name of a file or folder gives."""
    words = re.split(r"[-._ \d]+", name.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def by_split(folder: Path | None, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The files of each split. Empty unless `folder` is laid out in splits."""
    if folder is None:
        return {}
    found, data = defaultdict(list), [file for file in files if not _is_paper(file)]
    for file in data:
        if split := next(filter(None, map(split_of, file.relative_to(folder).parts)), None):
            found[split].append(file)
    # Among many books, one may be about a train and another about a test.
    others = len(data) - sum(map(len, found.values()))
    if len(found) > 1:
        return found if others <= len(data) / 2 or _are_tables(found["train"]) else {}
    return found if "train" in found and not others else {}


def choose(item: str, folder: Path | None, files: list[Path], wanted: Sequence[str]) -> list[Path]:
    """The files of the first of the `wanted` splits, or all if there are none. Names the rest."""
    if folder is None:
        return files
    if found := by_split(folder, files):
        split = next((split for split in wanted if found.get(split)), None)
        if split is None:
            raise BadInput(f"{item} has splits, but none named train. Name the files to read.")
        chosen, what = found[split], f"its {split} split"
        if len(variants := sorted({_variant(file.relative_to(folder)) for file in chosen})) > 1:
            raise BadInput(
                f"{item} has several {split} splits: {listed(variants)}. Name the folder of one, "
                f"or a pattern for its files. '{item}/**' reads every file."
            )
    else:
        data = [file for file in files if not _is_paper(file)]
        chosen, what = data if _are_tables(data) else files, "its tables"
    if rest := sorted(set(files) - set(chosen)):
        names = listed((str(file.relative_to(folder)) for file in rest), 6)
        console.say(f"{item}: reading {what}, and not {names}")
    return chosen


def _is_paper(file: Path) -> bool:
    """Whether the file only describes the data."""
    is_state = file.name == "state.json" and file.with_name("dataset_info.json").exists()
    return is_state or bool(_PAPERS.fullmatch(file.name))


def _are_tables(files: Sequence[Path]) -> bool:
    return bool(files) and all(kind(file) != "text" for file in files)


def _variant(file: Path) -> str:
    """What tells cola/train from sst2/train, and train_sft-00000-of-00001 from train_gen-...."""
    at = next(index for index, part in enumerate(file.parts) if split_of(part))
    shard = _SHARD.match(file.parts[at])
    return str(Path(*file.parts[:at], shard[1] if shard else "*"))

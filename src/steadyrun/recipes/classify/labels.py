"""The classes of a data set, and a held-out part with its share of each. Imports no torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from steadyrun.base import console, seeds
from steadyrun.errors import BadInput
from steadyrun.readers.tables.table import listed
from steadyrun.recipes.classify.example import Example, label_key

_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")
_MISSING = {
    *("nan", "null", "none", "n/a", "na", "#n/a", "<na>", "?", "-", "-100"),
    *("unknown", "unsup", "unlabeled", "unlabelled"),
}
_FEW = 20  # among fewer examples than this, a class of one is no surprise


def find_classes(examples: Sequence[Example]) -> list[str]:
    """The sorted labels, each in its commonest spelling. Refuses what cannot be labels."""
    groups = _by_class(examples)
    if len(groups) < 2:
        raise BadInput(
            f"{examples[0].where}: every example has the label {examples[0].label[:40]!r}. "
            "A classifier needs two classes or more. Add examples, or check --label-column."
        )
    if len(examples) >= _FEW:
        _check_rare(groups, len(examples))
    _warn_of_odd_classes(groups, len(examples))
    order = sorted(groups, key=lambda k: (0, float(k), k) if _NUMBER.fullmatch(k) else (1, 0, k))
    spellings = [Counter(example.label for example in groups[key]) for key in order]
    for spelled in spellings:
        if len(spelled) > 1:
            console.say(f"The labels {listed(spelled)} count as one class.")
    return [spelled.most_common(1)[0][0] for spelled in spellings]


def in_order_of(head: Sequence[str], classes: Sequence[str], source: str) -> list[str]:
    """`classes` in the places that they have in the trained `head` of `source`, if it fits."""
    if len(head) != len(classes):
        return list(classes)
    places: dict[int, str] = {}
    # "pos" is "positive", unless another class has that very name.
    for is_same in (str.__eq__, lambda a, b: a.startswith(b) or b.startswith(a)):
        for name in (name for name in classes if name not in places.values()):
            free = [at for at in range(len(head)) if at not in places]
            found = [at for at in free if is_same(label_key(head[at]), label_key(name))]
            if len(found) == 1:
                places[found[0]] = name
    rest = [name for name in classes if name not in places.values()]
    unplaced = iter(rest)
    ordered = [places[at] if at in places else next(unplaced) for at in range(len(head))]
    pairs = ", ".join(f"{a[:40]!r} as {b[:40]!r}" for a, b in zip(ordered[:10], head, strict=False))
    if len(rest) > 1 and not all(map(str.isdecimal, rest)):
        console.warn(
            f"{source} has other names for its classes, and starts by taking {pairs}. "
            "If that is wrong, give the data its names."
        )
    elif ordered != list(head):
        console.say(f"{source} takes {pairs}.")
    return ordered


def is_uneven(examples: Iterable[Example]) -> bool:
    """Whether some class is so rare that accuracy would hardly notice its loss."""
    sizes = list(map(len, _by_class(examples).values()))
    return max(sizes) > 3 * min(sizes)


def targets(examples: Iterable[Example], classes: Sequence[str], remedy: str) -> list[int]:
    """Each example's place in `classes`."""
    places = {label_key(name): place for place, name in enumerate(classes)}
    found = []
    for example in examples:
        if (place := places.get(label_key(example.label))) is None:
            raise BadInput(
                f"{example.where}: the label {example.label[:40]!r} is not one of the model's "
                f"classes: {listed(classes)}. {remedy}"
            )
        found.append(place)
    return found


def hold_out(
    examples: Sequence[Example], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Training and held-out examples. Copies of a text stay together, and no class is used up."""
    held: set[str] = set()
    kept: set[str] = set()
    for group in _by_class(examples).values():
        texts = sorted({e.text for e in group}, key=lambda text: seeds.key(seed, "hold-out", text))
        held.update(texts[: round(fraction * len(texts))])
        kept.add(texts[-1])
    held -= kept
    return [e for e in examples if e.text not in held], [e for e in examples if e.text in held]


def _by_class(examples: Iterable[Example]) -> dict[str, list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[label_key(example.label)].append(example)
    return groups


def _check_rare(groups: dict[str, list[Example]], total: int) -> None:
    """A title, a wrapped line or a file with no labels shows as classes of one example."""
    numbered = sum(len(group) for key, group in groups.items() if _NUMBER.fullmatch(key))
    lone = [group[0] for group in groups.values() if len(group) == 1]
    odd = [example for example in lone if not _NUMBER.fullmatch(label_key(example.label))]
    if odd and numbered >= 0.9 * total:
        raise BadInput(
            f"{odd[0].where}: the label {odd[0].label[:40]!r} occurs only here, and the others "
            "are numbers. Mend or remove the line."
        )
    if len(lone) > total / 5:
        raise BadInput(
            f"{lone[0].where}: {len(lone):,} labels occur only once, such as "
            f"{lone[0].label[:40]!r}, so they do not seem to be classes. Start each line with "
            "its label, or for a table give --label-column and --separator."
        )
    if lone:
        others = f", as do {len(lone) - 1:,} more" if len(lone) > 1 else ""
        console.warn(
            f"{lone[0].where}: the label {lone[0].label[:40]!r} occurs only once{others}. "
            "Check that it is meant as a class."
        )


def _warn_of_odd_classes(groups: dict[str, list[Example]], total: int) -> None:
    if len(groups) > max(5, total / 3):
        console.warn(
            f"There are {len(groups):,} classes for {total:,} examples. Check --label-column."
        )
    for key, group in groups.items():
        where, label = group[0].where, group[0].label[:40]
        # GLUE and SNLI mark a row with no label as -1, beside classes that count from 0.
        if key in _MISSING or (key == "-1" and "0" in groups and "-2" not in groups):
            console.warn(
                f"{where}: the label {label!r} often means that there is none, but is trained as "
                f"a class ({len(group):,} in all). If it is no class, remove those examples."
            )
        elif (bare := key.strip(".,;:!\"'")) != key and bare in groups:
            console.warn(f"{where}: {label!r} and {bare[:40]!r} are trained as two classes.")

"""The settings in which runs differ, for `status` and the page. No numpy."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from steadyrun.control.changes import overlaid
from steadyrun.control.journal import Entry
from steadyrun.web.changes import standing_changes

_IGNORED = ("notes", "mirror", "notify")  # they say nothing of how a run trains
_SET = "data of the set "  # in a run's identity, followed by the name of an evaluation set

Timeline = list[tuple[int, Any]]  # each value, with the step from which it held


@dataclass(frozen=True)
class Conditions:
    """What a run was trained with up to some step, and what it was scored on."""

    timelines: dict[str, Timeline] = field(default_factory=dict)
    sets: dict[str, str] = field(default_factory=dict)  # a fingerprint for each evaluation set


@dataclass(frozen=True)
class Comparison:
    differences: dict[str, list[str]]  # for each setting, its value in each run
    warnings: list[str]


def conditions(settings: Mapping[str, Any], entries: Sequence[Entry], step: int) -> Conditions:
    """`settings` are those of the latest start; the journal's `entries` tell what came before."""
    start = next((entry for entry in reversed(entries) if entry["kind"] == "start"), {})
    identity = start.get("identity", {})
    values = {name: value for name, value in settings.items() if name not in _IGNORED}
    if "recipe" not in settings:  # a script's model, optimizer and data are not among its settings
        values |= {name: value for name, value in identity.items() if not name.startswith(_SET)}
    values["parameters"] = start.get("model", {}).get("parameters")
    # The first start has the flags, or a Loop's rates and variables, that the run began with.
    for entry in itertools.takewhile(lambda entry: entry["kind"] != "began", entries):
        values |= entry.get("given", {}) | entry.get("model", {}).get("initial", {})

    timelines = {name: {0: value} for name, value in values.items()}
    for due in standing_changes(entries).values():
        if due.step <= step:
            before, values = values, overlaid(values, due.command.values)
            for name in before | values:
                if values.get(name) != before.get(name):
                    timelines.setdefault(name, {0: None})[due.step] = values.get(name)
    return Conditions(
        {name: list(timeline.items()) for name, timeline in timelines.items()},
        {name.removeprefix(_SET): v for name, v in identity.items() if name.startswith(_SET)},
    )


def compare(runs: Sequence[Conditions | None]) -> Comparison:
    """A run that cannot be read is None, and differs from no other."""
    known = [run for run in runs if run]
    differences = {}
    for name in dict.fromkeys(name for run in known for name in run.timelines):
        timelines = [run and run.timelines.get(name, [(0, None)]) for run in runs]
        first, *others = filter(None, timelines)
        if any(other != first for other in others):
            differences[name] = [_spelled(timeline) if timeline else "?" for timeline in timelines]
    warnings = [
        f"The set {name} holds different examples in these runs, so its scores may not compare."
        for name in dict.fromkeys(name for run in known for name in run.sets)
        if len({run.sets[name] for run in known if name in run.sets}) > 1
    ]
    return Comparison(differences, warnings)


def _spelled(timeline: Timeline) -> str:
    (_, first), *changes = timeline
    texts = [f"{_text(value)} from step {step:,}" for step, value in changes]
    if len(texts) > 2:
        texts = [f"{len(texts) - 1} changes", texts[-1]]
    return ", then ".join([_text(first), *texts])


def _text(value: Any) -> str:
    match value:
        case None | []:
            return "-"
        case str():
            return value
        case list():
            return " ".join(map(_text, value))
    return json.dumps(value, ensure_ascii=False, default=str)

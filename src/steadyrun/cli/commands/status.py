"""Say how runs are doing: state, progress, time left, best score, last save, pending commands."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.control.journal import Journal
from steadyrun.control.status import Status, loop_variables, status
from steadyrun.errors import Error
from steadyrun.store.folder import Folder, read_toml
from steadyrun.web import comparison

_ABSENT = "-"
_LONG = ("variables", "note", "pending")  # too long for a column
_MOST_COLUMNS = 4  # with more settings than this, each gets a row


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+")
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    found = [(run, status(run)) for run in args.runs]
    if args.json:
        records = [{"run": run, **asdict(current)} for run, current in found]
        flags.print_json(records if len(records) > 1 else records[0])
        return
    facts = [_facts(run, current) for run, current in found]
    if len(facts) == 1:
        print("\n".join(_list(facts[0])))
        return
    compared = comparison.compare([_conditions(run, current.step) for run, current in found])
    print("\n".join([*_table(facts), *_differences(facts, compared)]))


def _conditions(run: str, step: int) -> comparison.Conditions | None:
    folder = Folder(run)
    try:
        return comparison.conditions(read_toml(folder.settings), Journal(folder).entries, step)
    except (Error, OSError) as error:
        console.warn(f"The settings of {run} are not compared. {error}")
        return None


def _facts(run: str, current: Status) -> dict[str, str]:
    best, saved, left = current.best, current.saved, current.seconds_left
    step = f"{current.step:,}"
    if current.steps:
        step += f" of {current.steps:,} ({100 * current.step // current.steps}%)"
    facts = {
        "run": run,
        "state": current.state,
        "step": step,
        "loss": _number(current.loss),
        "lr": _number(current.lr),
        "time left": left is not None and current.alive and console.duration(left),
        "best": best and f"{best['metric']} {_number(best['score'])} at step {best['step']:,}",
        "last save": saved and f"step {saved['step']:,}, {_ago(saved['time'])}",
        "variables": " ".join(
            f"{name}={_ABSENT if value is None else value}"
            for name, value in loop_variables(Folder(run)).items()
        ),
        "note": current.message,
        "pending": "; ".join(current.pending),
    }
    return {name: _one_line(text) for name, text in facts.items() if text}


def _one_line(text: str) -> str:
    """Even in a pipe, which often ends on a terminal; --json has the exact text."""
    return console.printable(text).replace("\n", "\\n")


def _list(facts: dict[str, str]) -> list[str]:
    return [f"{name:<10} {text}" for name, text in facts.items()]


def _table(runs: list[dict[str, str]]) -> list[str]:
    names = ("run", "state", "step", "loss", "lr", "time left", "best", "last save")
    rows = [names, *([facts.get(name, _ABSENT) for name in names] for facts in runs)]
    long = [f"{f['run']}: {name}: {f[name]}" for f in runs for name in _LONG if name in f]
    return _aligned(rows) + long


def _differences(runs: list[dict[str, str]], compared: comparison.Comparison) -> list[str]:
    rows = [[name, *(facts.get(name, _ABSENT) for facts in runs)] for name in ("run", "best")]
    rows += [list(map(_one_line, [name, *texts])) for name, texts in compared.differences.items()]
    if len(compared.differences) <= _MOST_COLUMNS:
        rows = list(map(list, zip(*rows, strict=True)))
    table = ["", "Settings that differ:", *_aligned(rows)] if compared.differences else []
    return table + list(map(_one_line, compared.warnings))


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def _ago(moment: float) -> str:
    return f"{console.duration(max(time.time() - moment, 0))} ago"

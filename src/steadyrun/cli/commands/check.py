"""Prove that a script, or a `steadyrun train`, resumes exactly. Exits with 0 if so, else 1.

The command runs briefly, once straight and once killed and resumed, in temporary folders and with
no mirror, notices or trackers.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.errors import BadInput
from steadyrun.tools.check import Verdict, check

_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--steps N] [--json] -- COMMAND..."
    parser.add_argument(
        "--steps", type=int, metavar="N", help="how far to train; else past two epochs, if quick"
    )
    flags.add_json(parser)
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    configure(parser)
    return parser.parse_args(words)


def execute(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise BadInput("Expected a command, as in `steadyrun check -- python train.py`.")
    if args.steps is not None and args.steps < 2:
        raise BadInput("Expected --steps of at least 2, so that there is a step to kill it at.")
    program = (Path(word).name for word in command)
    if ("steadyrun", "resume") in zip(program, command[1:], strict=False):
        raise BadInput("A check begins its own runs. Give it the `steadyrun train` command.")
    if command[0] == "steadyrun":  # this one, even if it is not on the path
        command = [sys.executable, "-P", "-m", *command]
    verdict = check(command, args.steps)
    if args.json:
        flags.print_json(asdict(verdict))
    else:
        flags.print_text(_described(verdict))
    return 0 if verdict.identical else 1


def _described(verdict: Verdict) -> str:
    lines = ["Identical: killed and resumed, it ends with the same bits."]
    if not verdict.identical:
        names = console.listed(verdict.differs, _SHOWN)
        lines = [f"Not identical. These differ: {names}." if names else "Not identical."]
        if verdict.first_step is not None:
            lines.append(f"The loss first differs at step {verdict.first_step}.")
        lines.append(verdict.cause or "")
    passed = [
        f"{count} {what}{'' if count == 1 else 's'}" if count else f"no {what}"
        for count, what in ((verdict.epochs, "epoch end"), (verdict.evaluations, "evaluation"))
    ]
    resumes = " and ".join(map(str, verdict.resumed_from))
    lines.append(
        f"Covered: {'all' if verdict.finished else 'the first'} {verdict.steps} steps, with "
        f"{passed[0]} and {passed[1]} by the runner, "
        + (f"resumed from step {resumes}." if resumes else "and no resume.")
    )
    if verdict.further_runs:
        lines.append("The script goes on to another run, which was not checked.")
    return "\n".join(lines)

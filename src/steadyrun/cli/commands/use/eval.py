"""Score a model on data. With --follow, score a live run's checkpoints as they appear."""

import argparse
from typing import Any

import steadyrun as sr
from steadyrun.base import files
from steadyrun.cli import flags
from steadyrun.cli.commands.use import recognise
from steadyrun.cli.process import keep_freed_memory
from steadyrun.errors import BadInput
from steadyrun.recipes.job import Scoring, Target
from steadyrun.recipes.sets import scored
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder

_SET = "follow"


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s TARGET DATA... [flags]"
    flags.add_target(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument("--follow", action="store_true", help="go on until the run ends")
    parser.add_argument("--each", action="store_true", help="follow every checkpoint, in order")
    flags.add_json(parser)
    return recognise.parse(parser, words, "eval")


def execute(args: argparse.Namespace) -> None:
    target, machine = flags.target(args), args.machine
    if args.each and not args.follow:
        raise BadInput("--each goes with --follow.")
    if args.follow and getattr(args.settings, "quantize", None):
        raise BadInput("A quantised model cannot take new checkpoints. Leave out --quantize.")
    machine.apply()
    keep_freed_memory()
    if args.follow:
        target = _await_checkpoint(target)
    scoring: Scoring = args.recipe.scoring(target, scored(args.data), args.settings)
    where = {"device": machine.device, "precision": machine.precision}
    if not args.follow:
        scores = scoring.present(sr.evaluate(scoring.model, scoring.eval, **where))
        if args.json:
            flags.print_json(scores)
        else:
            flags.print_text(_spelled(scores, "\n"))
        return

    rows = []
    evals = {_SET: scoring.eval}
    for row in sr.follow(
        target.name, scoring.model, evals, each=args.each, which=args.weights, **where
    ):
        step = row.pop("step")
        scores = scoring.present({name.removeprefix(f"{_SET}/"): v for name, v in row.items()})
        rows.append({"step": step, **scores})
        if not args.json:
            flags.print_text(_spelled(rows[-1], "  "))
    if args.json:
        flags.print_json(rows)


def _await_checkpoint(target: Target) -> Target:
    if target.step is not None or target.weights == "best":
        raise BadInput("--follow scores new checkpoints, so it takes neither --step nor best.")
    folder = Folder.existing(target.name)
    while not CheckpointCatalog(folder).states() and sr.status(target.name).alive:
        files.pause(0.2)
    return Target(target.name, "latest")


def _spelled(scores: dict[str, Any], separator: str) -> str:
    return separator.join(
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in scores.items()
    )

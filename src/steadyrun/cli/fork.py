"""Branch a run at a checkpoint. Any flag of `train` changes a setting of the branch."""

import argparse

import steadyrun as sr
from steadyrun import console, settings
from steadyrun.cli import choices, flags
from steadyrun.config import Config
from steadyrun.folder import Folder


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s RUN NEW [--step N] [flags of train]"
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("new", metavar="NEW", help="a new or empty folder")
    parser.add_argument("--step", type=int, metavar="N", help="the checkpoint; else the newest")
    flags.add_json(parser)
    recipe = sr.read_settings(words[0]).get("recipe") if words and words[0][:1] != "-" else None
    if recipe:
        choices.add_flags(parser, recipe)
    return flags.parse_all(parser, words, recipe=recipe)


def execute(args: argparse.Namespace) -> None:
    chosen = {}
    if args.recipe:
        before = {k: v for k, v in sr.read_settings(args.run).items() if k != "mirror"}
        chosen = {"recipe": args.recipe, **choices.merge(args, args.recipe, before)}
        settings.pick(Config, chosen)
    step = sr.fork(args.run, args.new, step=args.step)
    if chosen:
        Folder(args.new).write_settings(choices.recordable(chosen))
    how = f"`steadyrun resume {args.new}`" if args.recipe else "Its script, given that folder,"
    console.say(f"{args.new} branches off {args.run} at step {step}. {how} trains it.")
    if args.json:
        flags.print_json({"step": step})

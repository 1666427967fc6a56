"""Branch a run at a checkpoint. Any flag of `train` changes a setting of the branch."""

import argparse

import steadyrun as sr
from steadyrun.base import console, settings
from steadyrun.cli import flags, train_flags
from steadyrun.config import Config
from steadyrun.control.changes import LIVE
from steadyrun.errors import BadInput
from steadyrun.recipes.launch import choices, registry
from steadyrun.restore import fork

_FIXED = ("optimizer", "freeze")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s RUN NEW [--step N] [flags of train]"
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("new", metavar="NEW", help="a new or empty folder")
    parser.add_argument("--step", type=int, metavar="N", help="the checkpoint; else the newest")
    flags.add_json(parser)
    name = sr.read_settings(flags.first(parser, words, "the run")).get("recipe")
    if recipe := registry.named(str(name)) if name else None:
        train_flags.add(parser, recipe)
    return flags.parse_all(parser, words, recipe=recipe)


def execute(args: argparse.Namespace) -> None:
    given = train_flags.given(args, args.recipe) if args.recipe else {}
    if args.recipe:
        before = sr.read_settings(args.run)
        settings.pick(Config, choices.merge(args.recipe, before, given).values)
        recorded = choices.merge(args.recipe, before, {}).values
        changed = {name for name, value in given.items() if value != recorded.get(name)}
        if fixed := [name for name in (*_FIXED, *args.recipe.fixed) if name in changed]:
            flag = choices.declared(args.recipe)[fixed[0]].flag
            raise BadInput(
                f"A branch keeps its model and optimizer, so {flag} cannot change. "
                f"Begin a new run with --init-from {args.run} instead."
            )
    # Sent as a `set` too, so that a flag wins over a live change even if it repeats an older flag.
    live = {name: value for name, value in given.items() if name in LIVE and value != "auto"}

    def amend(inherited: fork.Settings) -> fork.Settings:
        return choices.merge(args.recipe, inherited, given).recordable() if given else inherited

    step = fork.branch(args.run, args.new, args.step, live, amend)
    how = f"`steadyrun resume {args.new}`" if args.recipe else "Its script, given that folder,"
    console.say(f"{args.new} branches off {args.run} at step {step}. {how} trains it.")
    if args.json:
        flags.print_json({"step": step})

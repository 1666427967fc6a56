"""Write a self-contained folder with model.safetensors; for a language model, Hugging Face's."""

import argparse

from steadyrun.base import console, files
from steadyrun.cli import flags
from steadyrun.cli.commands.use import recognise
from steadyrun.recipes.launch import api


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s TARGET OUT [flags]"
    flags.add_target(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    flags.add_settings(parser, api.Export, without=("weights", "step"))
    flags.add_json(parser)
    added = recognise.add_flags(parser, "export")
    args = flags.parse_all(parser, words, added=added)
    flags.check_order(parser, args.target, args.out)
    return args


def execute(args: argparse.Namespace) -> None:
    target, out = flags.target(args), files.expanded(args.out)
    files.check_unused(out)
    recipe = api.exporter(target)
    own = recipe.settings.get("export") if recipe else None
    what = f"a {recipe.name} model" if recipe else "a script's run"
    recognise.refuse_stray(args, args.added, own, what)
    given = flags.given(args, api.Export) | (flags.given(args, own) if own else {})
    api.export(args.target, out, **given | {"weights": args.weights, "step": args.step})
    console.say(f"Wrote {out}.")
    if args.json:
        flags.print_json({"out": str(out), "files": sorted(path.name for path in out.iterdir())})

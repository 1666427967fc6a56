"""Start a run, or carry it on: the same command does both."""

import argparse
import os
import time
from dataclasses import asdict

from steadyrun.base import heartbeat
from steadyrun.cli import flags, supervisor, train_flags
from steadyrun.cli.process import keep_freed_memory
from steadyrun.recipes.launch import choices, registry
from steadyrun.recipes.recipe import Recipe
from steadyrun.store.folder import Folder


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    recipes = registry.RECIPES
    if not words or words[0] not in recipes:
        listed = "; ".join(f"{recipe.name}: {recipe.summary}" for recipe in recipes.values())
        parser.add_argument("recipe", metavar="|".join(recipes), help=listed)
    recipe = registry.named(flags.first(parser, words, "a recipe"))
    parser.prog += f" {recipe.name}"
    parser.usage = "%(prog)s DATA... --run DIR [flags]"
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument("--run", metavar="DIR", required=True, help="the run's folder")
    add_flags(parser, recipe)
    return flags.parse_all(parser, words[1:], recipe=recipe)


def add_flags(parser: argparse.ArgumentParser, recipe: Recipe) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="try one step, estimate time and disk, keep nothing"
    )
    flags.add_json(parser)
    train_flags.add(parser, recipe)


def execute(args: argparse.Namespace) -> int:
    since = float(os.environ.get(supervisor.SINCE, 0)) or time.time()
    folder, given = Folder(args.run), train_flags.given(args, args.recipe)
    chosen = choices.resolve(args.recipe, folder, args.data, given, dry_run=args.dry_run)
    if not args.dry_run and wants_supervisor(chosen.launch):
        return supervisor.supervise(args.words, chosen.launch, since)

    from steadyrun.recipes.launch import assembly

    keep_freed_memory()
    run = assembly.assemble(folder, chosen, keep_nothing=args.dry_run)
    if args.dry_run:
        from steadyrun.cli import dry_run

        dry_run.show(run, as_json=args.json)
        return 0
    result = run.fit(since=since)
    if args.json and run.is_chief:
        flags.print_json(asdict(result))
    return 0


def wants_supervisor(launch: choices.Launch) -> bool:
    """Not if ours has started this process, or torchrun has."""
    return not heartbeat.attach() and "RANK" not in os.environ and launch.supervised

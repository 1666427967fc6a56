"""Start a run, or carry it on: the same command does both."""

import argparse
import os
from dataclasses import asdict

from steadyrun.base import heartbeat, launcher
from steadyrun.cli import flags, process, supervisor, train_flags
from steadyrun.errors import BadInput
from steadyrun.proof import trial
from steadyrun.recipes.launch import choices, registry
from steadyrun.recipes.recipe import Recipe
from steadyrun.store.folder import Folder


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    recipes = registry.RECIPES
    if not words or words[0] not in recipes:
        listed = "; ".join(f"{recipe.name}: {recipe.summary}" for recipe in recipes.values())
        parser.add_argument("recipe", metavar="|".join(recipes), help=listed)
    what = f"a recipe ({', '.join(recipes)})"
    if (name := flags.first(parser, words, what)) not in recipes and os.path.lexists(name):
        raise BadInput(f"Name {what} before the data, as in `steadyrun train lm {name}`.")
    recipe = registry.named(name)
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
    with supervisor.one_time_limit() as since:
        return _train(args, since)


def _train(args: argparse.Namespace, since: float) -> int:
    folder, given = Folder(trial.folder_for(args.run)), train_flags.given(args, args.recipe)
    chosen = choices.resolve(args.recipe, folder, args.data, given, dry_run=args.dry_run)
    if not args.dry_run and wants_supervisor(chosen.launch):
        return supervisor.supervise(args.words, chosen.launch, since)

    process.import_torch()
    process.keep_freed_memory()
    from steadyrun.recipes.launch import assembly

    if args.dry_run:
        from steadyrun.cli import dry_run

        dry_run.show(assembly.assemble(folder, chosen, keep_nothing=True), as_json=args.json)
        return 0
    result = assembly.fit(folder, chosen, since=since)
    if args.json and launcher.place().rank == 0:
        flags.print_json(asdict(result))
    return 0


def wants_supervisor(launch: choices.Launch) -> bool:
    """Not if ours has started this process, or another launcher has."""
    return not heartbeat.attach() and not launcher.is_launched() and launch.supervised

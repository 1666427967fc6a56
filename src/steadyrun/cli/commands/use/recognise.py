"""Parse a command whose further flags depend on the recipe that its TARGET belongs to."""

import argparse

from steadyrun.base.settings import declarations
from steadyrun.cli import flags
from steadyrun.errors import BadInput
from steadyrun.recipes.launch import registry
from steadyrun.recipes.recipe import Recipe


def add_flags(parser: argparse.ArgumentParser, command: str) -> set[str]:
    """Add every recipe's flags for `command`, and return their names."""
    added: set[str] = set()
    for recipe in _serving(command):
        flags.add_settings(parser, recipe.settings[command], recipe.name, without=added)
        added |= declarations(recipe.settings[command]).keys()
    return added


def refuse_stray(args: argparse.Namespace, added: set[str], own: type | None, what: str) -> None:
    if stray := sorted((added & vars(args).keys()) - (declarations(own).keys() if own else set())):
        raise BadInput(f"--{stray[0].replace('_', '-')} is not for {what}.")


def parse(parser: argparse.ArgumentParser, words: list[str], command: str) -> argparse.Namespace:
    flags.add_settings(parser, flags.Machine, "machine")
    added = add_flags(parser, command)
    args = flags.parse_all(parser, words)
    flags.check_order(parser, args.target, args.data[-1])
    args.recipe = registry.of_target(flags.target(args))
    if (own := args.recipe.settings.get(command)) is None:
        names = ", ".join(recipe.name for recipe in _serving(command))
        raise BadInput(f"{args.target} is no model for {names}.")
    refuse_stray(args, added, own, f"a {args.recipe.name} model")
    args.settings = flags.chosen(args, own)
    args.machine = flags.chosen(args, flags.Machine)
    return args


def _serving(command: str) -> list[Recipe]:
    return [recipe for recipe in registry.RECIPES.values() if command in recipe.settings]

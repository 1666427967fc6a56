"""The flags of `train`, which `resume` and `fork` share."""

import argparse
from typing import Any

from steadyrun.cli import flags
from steadyrun.recipes.launch import choices
from steadyrun.recipes.recipe import Recipe

# The recipes choose these, so Config's own defaults would mislead.
_RECIPES_CHOOSE = ("schedule", "warmup", "log_every", "anchor_every", "precision", "save_every")


def add(parser: argparse.ArgumentParser, recipe: Recipe) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="settings, named as the flags")
    for title, group in choices.groups(recipe).items():
        flags.add_settings(parser, group, title, silent_defaults=_RECIPES_CHOOSE)


def given(args: argparse.Namespace, recipe: Recipe) -> dict[str, Any]:
    """What this command line says, by its flags or else by its TOML file."""
    declared = choices.declared(recipe)
    in_flags = {name: raw for name, raw in vars(args).items() if name in declared}
    return choices.with_file(recipe, in_flags, args.config)

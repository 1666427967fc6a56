"""Tell which recipe a TARGET belongs to."""

import argparse
import contextlib
import json

from steadyrun.base.settings import declarations
from steadyrun.cli import choices, flags
from steadyrun.errors import BadInput
from steadyrun.models import hub
from steadyrun.recipes.job import Target

_HEADS = {"ForQuestionAnswering": "qa", "ForSequenceClassification": "classify"}


def recipe_of(target: Target) -> str:
    if target.is_run:
        return choices.recipe_of(target.name)
    # Whatever cannot be told goes to lm, which has the most forms and explains what is wrong.
    with contextlib.suppress(BadInput, OSError, ValueError, LookupError, TypeError, AttributeError):
        folder, _ = hub.fetch(target.name, ["config.json", "steadyrun.json"])
        if (folder / "steadyrun.json").is_file():
            return str(json.loads((folder / "steadyrun.json").read_bytes())["recipe"])
        architecture = json.loads((folder / "config.json").read_bytes())["architectures"][0]
        return next(
            (recipe for head, recipe in _HEADS.items() if architecture.endswith(head)), "lm"
        )
    return "lm"


def parse(parser: argparse.ArgumentParser, words: list[str], group: str) -> argparse.Namespace:
    """Parse a command whose further flags are the settings `group` of the target's recipe."""
    flags.add_settings(parser, flags.Machine, "machine")
    having = {
        recipe: found
        for recipe in choices.RECIPES
        if (found := getattr(choices.recipe_module(recipe, "settings"), group, None))
    }
    seen: set[str] = set()
    for recipe, found in having.items():
        flags.add_settings(parser, found, recipe, without=seen)
        seen |= declarations(found).keys()
    args = flags.parse_all(parser, words)
    args.recipe = recipe_of(flags.target(args))
    if args.recipe not in having:
        raise BadInput(
            f"{args.target} is no model for {', '.join(having)}. For text, use generate."
        )
    if stray := sorted((seen & vars(args).keys()) - declarations(having[args.recipe]).keys()):
        raise BadInput(f"--{stray[0].replace('_', '-')} is not for a {args.recipe} model.")
    args.settings = having[args.recipe](**flags.given(args, having[args.recipe]))
    args.machine = flags.Machine(**flags.given(args, flags.Machine))
    return args

"""The recipes by name, and which of them a run or a model belongs to. Imports no torch."""

import contextlib
import json

from steadyrun.errors import BadInput, unknown
from steadyrun.models import hub
from steadyrun.recipes import classify, ctr, lm, qa
from steadyrun.recipes.job import Target
from steadyrun.recipes.recipe import Recipe
from steadyrun.store.folder import Folder, read_settings

RECIPES = {recipe.name: recipe for recipe in (lm.RECIPE, classify.RECIPE, qa.RECIPE, ctr.RECIPE)}


def named(name: str) -> Recipe:
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name]


def of_run(run: str) -> Recipe:
    if (name := read_settings(run).get("recipe")) is None:
        raise BadInput(
            f"{Folder(run)} was made by a script, which alone has its model. Run that script."
        )
    return named(str(name))


def of_target(target: Target) -> Recipe:
    """What cannot be told goes to lm, which has the most forms and explains what is wrong."""
    if target.is_run:
        return of_run(target.name)
    with contextlib.suppress(BadInput, OSError, ValueError, LookupError, TypeError, AttributeError):
        folder, _ = hub.fetch(target.name, ["config.json", "steadyrun.json"])
        if (folder / "steadyrun.json").is_file():
            return named(json.loads((folder / "steadyrun.json").read_bytes())["recipe"])
        architecture = json.loads((folder / "config.json").read_bytes())["architectures"][0]
        for recipe in RECIPES.values():
            if recipe.head and architecture.endswith(recipe.head):
                return recipe
    return lm.RECIPE

"""Click prediction, and any other yes-or-no label of a table of numbers and categories."""

from steadyrun.recipes.ctr.settings import Predict, Score, Train
from steadyrun.recipes.recipe import Recipe

RECIPE = Recipe(
    name="ctr",
    summary="click prediction",
    package=__name__,
    settings={"train": Train, "eval": Score, "predict": Predict},
    fixed=("model", "width"),
)

"""Extractive question answering: find the span of a passage that answers a question."""

from steadyrun.recipes.qa.settings import Predict, Score, Train
from steadyrun.recipes.recipe import Recipe

RECIPE = Recipe(
    name="qa",
    summary="extractive question answering",
    package=__name__,
    settings={"train": Train, "eval": Score, "predict": Predict},
    fixed=("model",),
    head="ForQuestionAnswering",
)

"""Text classification, with adversarial and semi-supervised training."""

from steadyrun.recipes.classify.settings import Predict, Score, Train
from steadyrun.recipes.recipe import Recipe

RECIPE = Recipe(
    name="classify",
    summary="a text classifier",
    package=__name__,
    settings={"train": Train, "eval": Score, "predict": Predict},
    paths=("unlabelled",),
    fixed=("model", "width"),
    head="ForSequenceClassification",
)

"""Language models: train, score, sample and export them."""

from steadyrun.recipes.lm.settings import Export, Predict, Score, Train
from steadyrun.recipes.recipe import Recipe

RECIPE = Recipe(
    name="lm",
    summary="a language model, on text, chats or preference pairs",
    package=__name__,
    settings={"train": Train, "eval": Score, "predict": Predict, "export": Export},
    fixed=(
        *("model", "layers", "heads", "width", "positions"),
        *("lora", "lora_alpha", "lora_targets", "base_dtype"),
    ),
)

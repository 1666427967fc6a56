"""What `eval`, `predict` and `export` do with a language model."""

from steadyrun.recipes.lm.chat.scoring import predict
from steadyrun.recipes.lm.export import export
from steadyrun.recipes.lm.scoring import scoring

__all__ = ["export", "predict", "scoring"]

"""What `steadyrun eval` and `steadyrun export` do with a language model."""

from steadyrun.recipes.lm.export import export
from steadyrun.recipes.lm.scoring import scoring

__all__ = ["export", "scoring"]

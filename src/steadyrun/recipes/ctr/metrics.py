"""The area under the ROC curve."""

import math

import numpy as np
from numpy.typing import ArrayLike


def auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The chance that a click scores above a non-click, a tie counting half. NaN without both."""
    scores, clicked = np.asarray(scores), np.asarray(labels) > 0
    clicks, others = np.sort(scores[clicked]), np.sort(scores[~clicked])
    if not len(clicks) or not len(others) or np.isnan(scores).any():
        return math.nan
    below, up_to = others.searchsorted(clicks, "left"), others.searchsorted(clicks, "right")
    return int((below + up_to).sum()) / (2 * len(clicks) * len(others))

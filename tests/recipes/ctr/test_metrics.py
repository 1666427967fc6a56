import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from steadyrun.recipes.ctr.metrics import auc


@pytest.mark.parametrize("levels", [1, 3, 10_000])
def test_auc_is_scikit_learns_with_any_number_of_ties(levels):
    draw = np.random.default_rng(0)
    scores, labels = draw.integers(levels, size=500), draw.integers(2, size=500)
    assert auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_auc_is_undefined_for_one_class():
    assert math.isnan(auc([0.1, 0.2], [1, 1]))

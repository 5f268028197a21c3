import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from fedtier.onboarding.tree import predicted


@pytest.mark.parametrize("distinct", [1, 7, 500])
@pytest.mark.parametrize("classification", [True, False])
def test_the_tree_predicts_what_scikit_learns_does(classification, distinct):
    rng = np.random.default_rng(distinct)
    x, new = rng.integers(0, distinct, 2000).astype(float), np.arange(-1.0, distinct + 1)
    y = 10 + np.sin(9 * x / distinct) + rng.normal(0, 0.3, len(x))
    if classification:
        y = np.round(y) if distinct > 1 else np.full(len(x), 3.0)  # with nothing to go by, the classes would tie
        theirs = DecisionTreeClassifier(max_leaf_nodes=12, class_weight="balanced")
    else:
        theirs = DecisionTreeRegressor(max_leaf_nodes=12)
    assert predicted(x, y, new, 12, classification) == pytest.approx(theirs.fit(x[:, None], y).predict(new[:, None]))

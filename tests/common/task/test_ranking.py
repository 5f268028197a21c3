import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from fedtier.common.task.ranking import Ranking, positive_class
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.supervised import Classification


def drawn(rows, seed=0):
    rng = np.random.default_rng(seed)
    positive = rng.random(rows) < 0.1
    return 2 * rng.normal(size=rows) + 3 * positive, positive


@pytest.mark.parametrize("decimals", [0, 6])
def test_the_areas_and_the_curve_are_scikit_learns_with_and_without_ties(decimals):
    scores, positive = drawn(700)
    ranking = Ranking.of(scores := scores.round(decimals), positive)
    expected = {"roc_auc": roc_auc_score(positive, scores), "pr_auc": average_precision_score(positive, scores)}
    assert ranking.areas() == pytest.approx(expected)
    precision, recall, _ = precision_recall_curve(positive, scores)
    assert {tuple(np.round(point, 9)) for point in ranking.curve()} <= set(
        map(tuple, np.c_[recall, precision].round(9))
    )
    assert ranking.curve()[-1][0] == 1


def test_one_kind_of_row_has_no_areas():
    assert Ranking.of(np.arange(3.0), np.zeros(3, bool)).areas() == {}


@pytest.mark.parametrize(
    ("classes", "shares", "positive"),
    [
        (("0", "1"), (0.1, 0.9), "1"),
        (("fault", "ok"), (0.9, 0.1), "fault"),
        (("Leak", "Normal"), (), "Leak"),
        (("cat", "dog"), (0.2, 0.8), "cat"),
        (("cat", "dog"), (), "dog"),
    ],
)
def test_the_positive_class_goes_by_its_name_and_then_by_rarity(classes, shares, positive):
    spec = TaskSpec((1,), classes, shares=shares)
    assert classes[positive_class(spec)] == positive
    outputs, y = torch.randn(200, 2, generator=torch.manual_seed(0)), (torch.arange(200) % 5 == 0).long()
    number = classes.index(positive)
    expected = average_precision_score(y == number, outputs.softmax(1)[:, number])
    assert Classification(spec).summary(outputs, y)["pr_auc"] == pytest.approx(expected)

import math

import pytest

from fedtier.common.errors import MalformedError
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import Sums, checked, metrics_of, pooled

CLASSES, AMOUNTS = TaskSpec((1,), ("a", "b")), TaskSpec((1,), (), scale=10.0)


def counted(hits, actual, loss=0.5):
    """Of two classes, so that what is missed of one is predicted as the other."""
    predicted = [hits[0] + actual[1] - hits[1], hits[1] + actual[0] - hits[0]]
    return Sums(sum(actual), {"loss": loss * sum(actual)}, {"hits": hits, "actual": actual, "predicted": predicted})


def test_the_metrics_of_classes_follow_from_the_devices_counts():
    total = pooled({"x": counted([18, 1], [20, 2], 0.25), "y": counted([9, 5], [10, 8], 0.75)})
    assert metrics_of(total, CLASSES) == {
        "loss": (5.5 + 13.5) / 40,
        "accuracy": 33 / 40,
        "balanced_accuracy": 0.75,
        "recall": {"a": 0.9, "b": 0.6},
        "precision": {"a": 27 / 31, "b": 6 / 9},
    }


def test_the_metrics_of_amounts_are_in_the_labels_units():
    # One device has labels of 0 and the other of 1, so their variance is a quarter. Every error is a half.
    parts = {
        name: Sums(8, {"loss": 2.0, "|e|": 4.0, "y": 8.0 * y, "y²": 8.0 * y * y}) for name, y in [("a", 0), ("b", 1)]
    }
    assert metrics_of(pooled(parts), AMOUNTS) == {"loss": 0.25, "rmse": 5, "mae": 5, "r2": 0}


def test_a_figure_that_rests_on_too_few_rows_is_hidden():
    found = metrics_of(counted([10, 1], [11, 1]), CLASSES)
    assert found == {"loss": 0.5, "accuracy": 11 / 12, "recall": {"a": 10 / 11}, "precision": {"a": 1}}


@pytest.mark.parametrize("loss", [1e300, math.inf, math.nan])
def test_a_liar_counts_for_twice_the_rows_and_four_times_the_loss_of_the_next(loss):
    honest = {str(name): counted([9, 9], [10, 10]) for name in range(8)}
    liar = counted([0, 0], [10**9, 10**9], loss)
    liar.totals["made up"] = 1.0
    found = metrics_of(pooled(honest | {"liar": liar}), CLASSES)
    assert (found["accuracy"], found["loss"]) == pytest.approx((0.8 * 0.9, 0.8 * 0.5 + 0.2 * 2))
    assert "made up" not in found


@pytest.mark.parametrize(
    "sums",
    [
        counted([2, 1], [2, 2]),
        counted([9, 1], [5, 5]),
        counted([5, 5], [5, 5], -1),
        Sums(9, {}),
        Sums(9, {"loss": 1}, {"hits": [9, 0]}),
        Sums(9, {"loss": 1}, dict.fromkeys(["hits", "actual", "predicted"], (3, 3, 3))),
        Sums(99, {"loss": 1}, dict.fromkeys(["hits", "actual", "predicted"], (3, 3))),
    ],
)
def test_sums_that_no_rows_could_give_are_refused(sums):
    with pytest.raises(MalformedError):
        checked(sums, CLASSES)

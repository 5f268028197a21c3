import numpy as np
import pytest

from fedtier.common.errors import MalformedError
from fedtier.common.model.alarms import histograms
from fedtier.common.protocol.messages import pack, unpack
from fedtier.common.task.ranges import ranges_of, threshold_of, with_tail
from fedtier.common.task.ranking import Scored
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import Sums, added, checked, metrics_of
from tests.common.task.test_ranking import drawn

SPEC = TaskSpec((1,), ("0", "1"))


def sent(scores, positive):
    sums = Sums(len(scores), {"loss": 1.0}, {}, histograms(Scored(scores, positive, ~positive)))
    return checked(unpack(pack(sums), Sums), SPEC)


def fleet(scores, positive, devices):
    return added(map(sent, np.split(scores, devices), np.split(positive, devices)))


@pytest.mark.parametrize("rows", [5, 9, 10, 23, 1000])
def test_no_range_holds_fewer_than_five_rows(rows):
    scores, positive = drawn(rows)
    odd = np.r_[np.nan, np.inf, -np.inf, scores[3:]]
    for each in (scores, scores.round(), scores * 1e-9, scores * 1e30, np.zeros(rows), np.full(rows, np.nan), odd):
        sums = sent(each, positive)
        assert min(sums.in_ranges(sums.scores).values()) >= 5
        assert np.isfinite(threshold_of(sums.in_ranges(sums.scores), 0.01))


def test_the_ranges_do_not_tell_where_single_rows_lie():
    def told(*bins):
        return set(ranges_of(np.sinh((np.array(bins) + 0.5) / 32), 5))

    # The lowest row, the highest, and the two beside the cut all move.
    assert told(1, 10, 12, 20, 31, 32, 44, 50, 52, 63) == told(8, 12, 14, 18, 22, 41, 46, 49, 50, 55)
    assert len(told(1, 10, 12, 20, 31, 32, 44, 50, 52, 63)) == 2
    assert len(told(1, 10, 20, 30, 44, 45, 70, 80, 90, 100)) == 1  # a cut would lie on the fifth and the sixth


def test_neither_the_rows_order_nor_their_labels_move_the_ranges():
    scores, positive = drawn(200)
    sums, unlabelled = sent(scores, positive), sent(scores, np.zeros(200, bool))
    assert pack(sums) == pack(sent(scores[::-1], positive[::-1]))
    assert sums.in_ranges(sums.scores) == unlabelled.scores["negative"]


def test_large_devices_ranges_add_up_to_the_areas_of_all_their_rows():
    scores, positive = drawn(4000)
    metrics, exact = metrics_of(fleet(scores, positive, 4), SPEC), Scored(scores, positive, ~positive).ranking.areas()
    assert metrics["roc_auc"] == pytest.approx(exact["roc_auc"], abs=0.002)
    assert metrics["pr_auc"] == pytest.approx(exact["pr_auc"], abs=0.02)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [5, 10, 25, 100])
def test_an_area_is_right_or_hidden(rows, sign):
    for seed in range(3):
        scores, positive = drawn(400, seed)
        metrics = metrics_of(fleet(sign * scores, positive, 400 // rows), SPEC)
        for name, exact in Scored(sign * scores, positive, ~positive).ranking.areas().items():
            assert metrics.get(name, exact) == pytest.approx(exact, abs=0.05)
        assert rows > 5 or "roc_auc" not in metrics
        assert rows < 100 or "roc_auc" in metrics


@pytest.mark.parametrize(
    ("devices", "share", "error"), [(1, 0.001, 0.05), (1, 0.3, 0.05), (50, 0.01, 0.1), (500, 0.01, 0.3)]
)
def test_a_threshold_lets_about_that_share_pass(devices, share, error):
    scores = drawn(100_000)[0]
    threshold = threshold_of(fleet(scores, np.zeros(len(scores), bool), devices).scores["negative"], share)
    assert (scores > threshold).mean() == pytest.approx(share, rel=error)


@pytest.mark.parametrize(
    "more", [({"negative": {(0, 1): 10**6}},), ({"negative": {(3, 3): 5}},), ({}, {"accuracy": 1.0})]
)
def test_impossible_ranges_and_areas_are_refused(more):
    with pytest.raises(MalformedError):
        checked(Sums(5, {"loss": 1.0}, {}, *more), SPEC)


@pytest.mark.parametrize("lower", [{}, {(500, 520): 95}])
@pytest.mark.parametrize("top", [(520, 521), (520, 560), (1023, 1024), (600, 1024)])
def test_a_tail_keeps_the_rows_and_stays_within_the_bins(lower, top):
    spread = with_tail(lower | {top: 5}, lower | {top: 5})
    assert sum(spread.values()) == pytest.approx(sum(lower.values()) + 5)
    assert all(0 <= start < stop <= 1024 for start, stop in spread)
    assert with_tail(lower, lower | {top: 5}) == lower  # the top range has rows of another kind only

import numpy as np
import pytest
from scipy.stats import lognorm

from fedtier.common.model.alarms import histograms, normal_in, out_of_line, own_threshold, threshold_from
from fedtier.common.task.ranking import Scored
from fedtier.common.task.schema import Schema, Timing
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import Sums, added, checked


@pytest.mark.parametrize(("steps", "needed"), [(0, 200), (3, 200), (25, 500)])
def test_longer_windows_need_more_rows_for_a_threshold_of_the_devices_own(steps, needed):
    schema = Schema(timing=Timing(lags=tuple(range(steps))[::-1]))
    spec = TaskSpec((steps, 1) if steps else (1,), (), schema=schema, anomaly=True)

    def normal(rows):
        return fleet_of(np.linspace(0, 1, rows))["device-0"]

    assert own_threshold(normal(needed - 1), spec, 0.01, fleet=0.95) is None
    found = [own_threshold(normal(needed), spec, 0.01, fleet=0.95), threshold_from(normal(needed - 1), spec, 0.01)]
    assert found == pytest.approx([0.99] * 2, abs=0.04)


@pytest.mark.parametrize(("fleet", "has_own"), [(0.5, True), (0.85, True), (0.95, False), (2, False), (None, False)])
def test_a_small_device_leaves_a_threshold_that_a_tenth_of_its_rows_exceed(fleet, has_own):
    found = own_threshold(fleet_of(np.linspace(0, 1, 100))["device-0"], TaskSpec((1,), (), anomaly=True), 0.01, fleet)
    assert found == (pytest.approx(1, abs=0.05) if has_own else None)


@pytest.mark.parametrize(("devices", "rows"), [(20, 12), (20, 25), (6, 50), (1, 500)])
def test_small_devices_reports_give_about_the_share_of_false_alarms_that_was_asked(devices, rows):
    spec, rng, unknown = TaskSpec((1,), (), anomaly=True), np.random.default_rng(0), np.zeros(rows, bool)

    def report():
        return Sums(rows, {}, {}, histograms(Scored(rng.lognormal(size=rows), unknown, unknown)))

    def threshold():
        return threshold_from(added(normal_in([report(), report()], spec) for _ in range(devices)), spec, 0.01)

    assert np.mean([lognorm.sf(threshold(), 1) for _ in range(12)]) == pytest.approx(0.01, abs=0.0035)


@pytest.mark.parametrize("anomaly", [True, False])
@pytest.mark.parametrize("others", ["negative", "positive"])
@pytest.mark.parametrize("sliver", [0, 5e-324, 1e-322, 1e-30])
def test_a_range_with_a_sliver_of_a_row_counts_for_nothing(anomaly, others, sliver):
    spec = TaskSpec((1,), () if anomaly else ("a", "b"), anomaly=anomaly)

    def threshold(top):
        scores = {"negative": top, "positive": {}}
        scores[others] = scores[others] | {(500, 520): 100}
        return threshold_from(normal_in([checked(Sums(100, {"loss": 1.0}, {}, scores), spec)], spec), spec, 0.01)

    assert threshold({(600, 700): sliver}) == threshold({})


def fleet_of(*scores):
    def normal(each):
        unknown = np.zeros(len(each), bool)
        sums = Sums(len(each), {}, {}, histograms(Scored(each, unknown, unknown)))
        return normal_in([sums], TaskSpec((1,), (), anomaly=True))

    return {f"device-{number}": normal(each) for number, each in enumerate(scores)}


@pytest.mark.parametrize(("devices", "rows", "faults"), [(3, 300, 12), (8, 300, 300), (8, 300, 30), (40, 20, 20)])
def test_a_device_whose_faults_would_fill_the_fleets_share_is_out_of_line(devices, rows, faults):
    scores = np.random.default_rng(0).normal(size=(devices, rows))
    scores[1, :faults] += 30
    assert out_of_line(fleet_of(*scores), 0.01) == ["device-1"]


def test_of_two_devices_neither_is_out_of_line():
    assert out_of_line(fleet_of(np.linspace(0, 1, 300), np.linspace(50, 51, 200)), 0.01) == []


@pytest.mark.parametrize(("devices", "rows"), [(4, 300), (10, 100), (60, 12), (60, 40)])
@pytest.mark.parametrize("kind", ["long tails", "unlike spreads", "unlike levels"])
def test_sound_devices_are_hardly_ever_out_of_line(kind, devices, rows):
    rng, shape = np.random.default_rng(0), (devices, rows)
    draw = {
        "long tails": lambda: rng.lognormal(size=shape),
        "unlike spreads": lambda: rng.exponential(size=shape) * rng.uniform(1, 3, (devices, 1)),
        "unlike levels": lambda: rng.normal(0, 0.1, shape) + rng.normal(size=(devices, 1)),
    }[kind]
    trials = 240 // devices
    assert sum(len(out_of_line(fleet_of(*draw()), 0.01)) for _ in range(trials)) <= 0.02 * 240


def test_a_large_device_is_not_out_of_line_for_reaching_further_into_a_long_tail():
    rng = np.random.default_rng(0)
    assert out_of_line(fleet_of(*rng.lognormal(size=(3, 2000)), *rng.lognormal(size=(400, 20))), 0.01) == []

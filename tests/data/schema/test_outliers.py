import numpy as np
import pytest

from fedtier.data.schema.outliers import IN_INPUTS, outliers, usual_range
from tests.data.trials import public, save, trial_of

RNG = np.random.default_rng(0)
PULSE = RNG.normal(80, 12, 100).round()


@pytest.mark.parametrize("slips", [[920], [-9999], [1e300, -1e300], [7200, 8800, 1e6], [123_456] * 20])
def test_slips_of_any_size_are_outliers(slips):
    assert outliers(np.r_[PULSE, np.nan, slips]).tolist() == [False] * 101 + [True] * len(slips)


@pytest.mark.parametrize(
    "values",
    [
        PULSE,
        RNG.lognormal(0, 1.5, 1000),
        np.r_[np.zeros(999), 1],
        np.r_[np.zeros(995), 0.1, 5, 30, 200, 4000],
        np.r_[np.zeros(900), RNG.lognormal(5, 1, 100)],
        np.r_[RNG.normal(0, 1, 90), RNG.normal(500, 1, 10)],
        np.ones(5),
    ],
)
def test_heavy_tails_rare_flags_and_second_modes_are_not(values):
    assert not outliers(values).any()


def test_a_histogram_is_enough():
    assert usual_range(np.array([1.0, 2, 4, 8, 1024]), np.array([10, 50, 30, 9, 1]), IN_INPUTS) == (1, 8)
    assert usual_range(np.array([1.0, 2, 4, 8, 1024]), np.array([10, 50, 30, 9, 20]), IN_INPUTS) == (1, 1024)


def test_one_slip_sets_the_scale_of_neither_a_column_nor_a_label(caplog):
    clean = {"pulse": PULSE, "label": PULSE / 7}
    source = save("rows.csv", {name: np.r_[cells, cells, 5e4] for name, cells in clean.items()})
    slipped = save("public.csv", {name: np.r_[cells, 9200] for name, cells in clean.items()})
    trial = trial_of({"topology.devices": 1}, source=source, public=slipped, test=save("test.csv", clean))
    (feature,) = trial.spec.schema.features
    assert (feature.centre, feature.scale) == pytest.approx((PULSE.mean(), PULSE.std()))
    assert trial.spec.scale == pytest.approx(PULSE.std() / 7) and feature.high < 200
    assert "column 'pulse': 1 of its 101" in caplog.text and "column 'label': 1 of its 101" in caplog.text
    assert "labels in column 'label' lie far from all others, the first at" in caplog.text
    assert all(rows.y.abs().max() < 4 for rows in (public(trial), *trial.devices.values()))


def test_one_slip_does_not_set_the_scale_of_a_channel(caplog):
    x = (RNG.normal(size=(60, 2, 30)) * [[1], [50]]).astype(np.float32)
    x[3, 0, 7] = 1e6
    for name in ("rows", "public"):
        np.savez(name, x=x, label=np.arange(60) % 2)
    scaling = trial_of(source="rows.npz", public="public.npz").spec.schema.scaling
    assert scaling.scale == pytest.approx((1, 50), rel=0.1) and "channel 0" in caplog.text

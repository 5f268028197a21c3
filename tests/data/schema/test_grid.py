import numpy as np
import pytest

from fedtier.common.task.description import WEIGHT
from fedtier.data.schema.grid import histogram, middle


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (5, 7, 6),
        (1009.5, 1017, 1016),
        (-7, -5, -6),
        (-1, 300, 0),
        (0.3, 0.3, 0.3),
        (0, 3, 2),
        (5e-324, 1.7e308, 2**1023),
    ],
)
def test_a_cell_is_known_by_its_middle(low, high, expected):
    assert middle(low, high) == expected


@pytest.mark.parametrize(("mean", "spread"), [(1013.2, 5), (1023, 5), (1.7e9, 3600), (0, 1e-20), (-3e100, 1e98)])
@pytest.mark.parametrize("rows", [60, 5000])
def test_one_grid_serves_every_scale(mean, spread, rows):
    values = np.random.default_rng(0).normal(mean, spread, rows)
    found = histogram(values, None)
    cells, weights = np.array(list(found)), np.array(list(found.values()))
    centre = np.average(cells, weights=weights)
    assert abs(centre - values.mean()) < 0.15 * spread
    assert np.average((cells - centre) ** 2, weights=weights) ** 0.5 == pytest.approx(values.std(), rel=0.2)
    assert not set(found) & set(values)


def test_a_value_is_told_only_if_five_rows_or_subjects_share_it():
    values = np.array([0.0] * 15 + [73.519] * 5)
    assert histogram(values, None) == {0: WEIGHT * 3 // 4, 73.519: WEIGHT // 4}
    assert histogram(values[:-1], None) == {0: WEIGHT}
    assert histogram(values, np.arange(20).clip(max=18)) == {0: WEIGHT}
    assert histogram(np.arange(100.0), np.arange(100) % 4) == {}

import numpy as np
import pytest

from fedtier.common.task.schema import Feature, Schema
from fedtier.data.schema.drift import warn_of_oddities
from tests.data.trials import table_of

WEIGHT = Feature("c", "number", centre=50, scale=20, low=0, high=100)
ZEROS = Feature("c", "number", centre=0, scale=1, low=0, high=0)
KIND = Feature("c", "category", categories=("a", "b"))
USUAL = np.linspace(1, 99, 30)


@pytest.mark.parametrize(
    ("feature", "cells", "remark"),
    [
        (WEIGHT, USUAL, None),
        (WEIGHT, USUAL * 1.2, None),
        (WEIGHT, [50] * 5, None),
        (WEIGHT, [50] * 30, "is constant (50 to 50, public 0 to 100)"),
        (WEIGHT, USUAL + 273, "is far outside"),
        (WEIGHT, [5000], "is far outside"),
        (WEIGHT, [*USUAL, -9999], "is far outside"),
        (WEIGHT, USUAL / 1000, "is far smaller"),
        (WEIGHT, ["?"] * 30, "is missing throughout"),
        (ZEROS, [0] * 30, None),
        (ZEROS, [0, 1] * 15, None),
        (ZEROS, USUAL, "is far outside"),
        (KIND, "aab" * 9 + "z", None),
        (KIND, "xya", "has mostly categories that the public rows lack (2 of 3)"),
        (KIND, ["?"] * 30, "is missing throughout"),
    ],
)
def test_other_units_and_stuck_sensors_are_named_and_usual_columns_are_not(caplog, feature, cells, remark):
    warn_of_oddities(table_of({"c": cells, "n": range(len(cells))}), Schema(features=(feature,)))
    assert f"column 'c' {remark}" in caplog.text if remark else not caplog.text

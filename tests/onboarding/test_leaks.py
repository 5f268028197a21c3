import numpy as np
import pytest

from fedtier.data.table import Column
from fedtier.onboarding.leaks import leaking_columns


def column(name, numbers):
    return Column(name, numbers, np.full(len(numbers), -1, np.int32), [])


@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (0, 1e-10), (1e12, 1)])
def test_a_column_that_holds_the_amount_is_named_in_any_unit(centre, scale):
    copy, noise = np.random.default_rng(0).uniform(size=(2, 500))
    found = leaking_columns([column("noise", noise), column("copy", copy)], centre + scale * copy, classification=False)
    assert [name for name, _ in found] == [["copy"]]

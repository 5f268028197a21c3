import sys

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


@pytest.mark.parametrize("classification", [True, False])
def test_columns_that_cannot_leak_need_no_tree(classification, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.tree", None)
    x = np.random.default_rng(0).normal(size=(5, 1000))
    y = x.sum(0) > 2 if classification else x.sum(0)
    columns = [column("a", x[0]), column("b", x[1]), column("c", 1.0 * (x[2] > 0)), column("d", 1.0 * (x[3] > 0))]
    assert leaking_columns(columns, y.astype(float), classification) == []


@pytest.mark.parametrize("bands", [2, 7, 16])
def test_a_column_whose_bands_alternate_between_classes_is_named(bands):
    x = np.random.default_rng(0).integers(bands, size=600).astype(float)
    assert leaking_columns([column("band", x)], x % 2, classification=True) == [(["band"], 1.0)]

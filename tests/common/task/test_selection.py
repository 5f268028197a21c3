import numpy as np
import pytest

from fedtier.common.task.selection import Selection, spans


@pytest.mark.parametrize(("rows", "share"), [(0, 1), (5, 0), (70_001, 1), (70_001, 0.5), (70_001, 0.001)])
def test_a_selection_stands_for_the_numbers_of_its_rows(rows, share):
    mask = np.random.default_rng(0).random(rows) < share
    selection, expected = Selection(mask[some] for some in spans(rows)), np.flatnonzero(mask)
    assert len(selection) == len(expected) and selection.all().tolist() == expected.tolist()
    assert selection[np.arange(len(expected))[::-1]].tolist() == expected[::-1].tolist()

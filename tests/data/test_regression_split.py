import numpy as np
import torch

from fedtier.common.config.settings import Settings
from fedtier.data.splits.cutting import held_out, public_rows


def test_amounts_are_drawn_from_all_over_each_tenth():
    """The labels are 0 to 9,999, so a row's place within its tenth averages 500, give or take 10."""
    y = torch.arange(10_000.0)
    test = held_out(y, np.zeros(len(y), np.int64), [""], 0.2, Settings())
    places = [float((y[rows] % 1000).mean()) for rows in (test, public_rows(y, Settings()))]
    assert all(450 < place < 550 for place in places), places

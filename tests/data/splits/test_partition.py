import numpy as np
import pytest
import torch

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.data.splits.partition import partition

Y = torch.arange(2000) % 10


def class_counts(devices, **skew):
    return np.array([np.bincount(Y[rows], minlength=10) for rows in partition(Y, devices, Data(**skew), 0)])


@pytest.mark.parametrize("devices", [5, 300])
@pytest.mark.parametrize("skew", [{}, {"dirichlet": 0.001}, {"dirichlet": 0.5}, {"labels": 2}])
def test_every_row_goes_to_one_device_by_the_seed_and_none_is_empty(skew, devices):
    shares, again, other = ([rows.tolist() for rows in partition(Y, devices, Data(**skew), s)] for s in (0, 0, 1))
    assert len(shares) == devices
    assert all(shares)
    assert sorted(row for rows in shares for row in rows) == list(range(2000))
    assert shares == again != other


def test_iid_shares_are_even_and_hold_every_class():
    counts = class_counts(7)
    assert set(counts.sum(1)) == {285, 286}
    assert counts.min() > 10


@pytest.mark.parametrize("concentration", [0.1, 1.0, 100.0])
def test_dirichlet_shares_are_as_concentrated_as_the_distribution_says(concentration):
    shares = class_counts(20, dirichlet=concentration) / 200
    expected = (concentration + 1) / (20 * concentration + 1)  # of the sum of squared shares
    assert (shares**2).sum(0).mean() == pytest.approx(expected, rel=0.3)


def test_each_device_holds_the_number_of_classes_asked_for():
    assert (class_counts(13, labels=3) > 0).sum(1).tolist() == [3] * 13


@pytest.mark.parametrize(
    ("devices", "skew"), [(2001, {}), (5, {"labels": 11}), (3, {"labels": 3}), (999, {"labels": 9})]
)
def test_an_impossible_partition_is_refused(devices, skew):
    with pytest.raises(InputError, match=r"data\.labels" if skew else r"topology\.devices"):
        partition(Y, devices, Data(**skew), 0)

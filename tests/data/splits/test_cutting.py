import numpy as np
import pytest
import torch

from fedtier.common.errors import InputError
from fedtier.data.splits.cutting import groups, held_out, public_rows
from tests.data.trials import settings_of

Y = torch.tensor([0] * 90 + [1] * 10)
OWNERS = np.arange(100) % 10
SITES = ["north"] * 5 + ["south"] * 5


def test_groups_keep_their_order_and_may_be_empty():
    assert [rows.tolist() for rows in groups(np.array([2, 0, 2, 0]), 4)] == [[1, 3], [], [0, 2], []]


def test_random_test_rows_keep_the_classes_shares_and_follow_the_seed():
    one, again, other = (held_out(Y, OWNERS, SITES, 0.2, settings_of({"seed": seed})) for seed in (0, 0, 1))
    assert Y[one].bincount().tolist() == [18, 2]
    assert (one == again).all() and (one != other).any()


def test_random_test_rows_cover_every_tenth_of_an_amount():
    chosen = held_out(torch.arange(100.0), OWNERS, SITES, 0.2, settings_of())
    assert chosen.reshape(10, 10).sum(1).tolist() == [2] * 10


def test_each_devices_last_rows_are_held_out():
    assert np.flatnonzero(held_out(Y, OWNERS, SITES, 0.2, settings_of(split="last"))).tolist() == [*range(80, 100)]


@pytest.mark.parametrize("seed", range(3))
def test_whole_devices_are_held_out_from_every_site(seed):
    chosen = held_out(Y, OWNERS, SITES, 0.2, settings_of({"seed": seed}, split="devices"))
    assert chosen.sum() == 20 and [SITES[device] for device in np.unique(OWNERS[chosen])] == ["north", "south"]


@pytest.mark.parametrize(("share", "rows"), [(0.01, 10), (0.99, 90)])
def test_at_least_one_device_is_tested_and_one_trains(share, rows):
    assert held_out(Y, OWNERS, SITES, share, settings_of(split="devices")).sum() == rows


def test_a_class_of_two_rows_has_a_public_one_but_no_number_that_was_asked_for_is_exceeded():
    y = torch.tensor([0] * 97 + [1, 1, 2])
    assert y[public_rows(y, settings_of())].unique().tolist() == [0, 1]
    many = torch.arange(120) % 30
    assert many[public_rows(many, settings_of())].bincount().tolist() == [1] * 30
    assert len(public_rows(many, settings_of(public=12))) == 12


def test_public_rows_are_taken_class_wise_and_leave_most_of_a_rare_class():
    assert Y[public_rows(Y, settings_of())].bincount().tolist() == [10, 3]
    assert Y[public_rows(Y, settings_of(public=20))].bincount().tolist() == [10, 5]
    with pytest.raises(InputError, match="above half"):
        public_rows(Y, settings_of(public=51))


@pytest.mark.parametrize(("rows", "public"), [(22, 0), (30, 10), (70, 20), (120, 20), (400, 40), (20_000, 1000)])
def test_a_small_table_gives_more_than_a_tenth_as_public_rows(rows, public):
    assert len(public_rows(torch.arange(float(rows)), settings_of())) == public

"""Each row's input is its number, so the parts can be told apart."""

import pytest
import torch

from fedtier.client.holdout import divided
from fedtier.common.config.settings import Client, Settings
from fedtier.common.task.examples import Examples


def parts(y, share=0.2, name="a", group=None):
    rows = Examples(torch.arange(len(y)), y, group)
    return list(vars(divided(rows, Settings(client=Client(holdout=share)), name)).values())


def test_each_class_gives_its_share_to_both_parts():
    found = parts(torch.tensor([0] * 80 + [1] * 20))
    assert [part.y.bincount().tolist() for part in found] == [[64, 16], [8, 2], [8, 2]]
    assert sorted(torch.cat([part.x for part in found]).tolist()) == list(range(100))


def test_the_draw_follows_from_the_name():
    first, again, other = (parts(torch.arange(100.0), name=name)[2].x.tolist() for name in "aab")
    assert first == again != other


@pytest.mark.parametrize(
    ("rows", "share", "sizes"),
    [(0, 0.2, [0, 0, 0]), (1, 0.9, [1, 0, 0]), (2, 0.9, [1, 0, 1]), (35, 0.2, [28, 2, 5]), (20, None, [20, 0, 0])],
)
def test_a_small_device_keeps_rows_to_train_on(rows, share, sizes):
    assert [len(part) for part in parts(torch.arange(float(rows)), share)] == sizes


def test_a_group_stays_in_one_part():
    found = parts(torch.zeros(100, dtype=torch.int64), group=torch.arange(100) // 5)
    assert [(len(part), len(part.group.unique())) for part in found] == [(80, 16), (10, 2), (10, 2)]


def test_a_device_that_is_one_group_holds_out_rows():
    zeros = torch.zeros(100, dtype=torch.int64)
    assert [len(part) for part in parts(zeros, group=zeros)] == [80, 10, 10]

import pytest
import torch

from fedtier.common.selection import STANDARD_ERRORS, clearly_worse, ranked


def test_equal_losses_rank_by_name_and_those_that_are_not_finite_have_no_rank():
    assert ranked({"c": 1.0, "n": torch.nan, "b": 2.0, "a": 2.0, "i": torch.inf}) == ["c", "a", "b"]


@pytest.mark.parametrize(("margin", "worse"), [(0.01, True), (-0.01, False)])
def test_a_prefix_is_clearly_worse_beyond_so_many_standard_errors_of_the_paired_difference(margin, worse):
    lowest, noise = torch.arange(100.0) + 1, torch.tensor([1.0, -1.0]).repeat(50)  # a standard error of 0.1
    assert clearly_worse(lowest + noise + 0.1 * STANDARD_ERRORS + margin, lowest) == worse


def test_ruin_on_a_few_rows_does_not_pass_as_chance():
    lowest = torch.ones(35)
    assert clearly_worse(torch.cat([lowest[:3] + 1e6, lowest[3:]]), lowest)

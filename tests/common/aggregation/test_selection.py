import pytest
import torch

from fedtier.common.aggregation.selection import STANDARD_ERRORS, best_prefix, clearly_worse, ranked
from fedtier.common.compression.update import Update, Weights
from tests.builders import sends, serve


def test_equal_losses_rank_by_name_and_those_that_are_not_finite_have_no_rank():
    assert ranked({"c": 1.0, "n": torch.nan, "b": 2.0, "a": 2.0, "i": torch.inf}) == ["c", "a", "b"]


@pytest.mark.parametrize(("margin", "worse"), [(0.01, True), (-0.01, False)])
def test_a_prefix_is_clearly_worse_beyond_so_many_standard_errors_of_the_paired_difference(margin, worse):
    lowest, noise = torch.arange(100.0) + 1, torch.tensor([1.0, -1.0]).repeat(50)  # a standard error of 0.1
    assert clearly_worse(lowest + noise + 0.1 * STANDARD_ERRORS + margin, lowest) == worse


def test_ruin_on_a_few_rows_does_not_pass_as_chance():
    lowest = torch.ones(35)
    assert clearly_worse(torch.cat([lowest[:3] + 1e6, lowest[3:]]), lowest)


@pytest.mark.parametrize("good", [1, 31, 700, 1000])
def test_of_a_long_order_few_prefixes_are_scored_and_the_best_keeps_nearly_all_that_is_good(good):
    nothing, scored = torch.zeros(0).double(), []
    updates = {f"{i:04}": Update(torch.tensor([0.0 if i < good else 1e3]), None, nothing) for i in range(1000)}

    def loss(averages):
        scored.extend(averages)
        return torch.stack([1 + average.values.expand(10) for average in averages])

    kept = best_prefix(Weights(torch.zeros(1), nothing), updates, list(updates), loss)
    assert good * 15 / 16 <= len(kept) <= good
    assert len(scored) < 100


@pytest.mark.parametrize(("other", "expected"), [(0.2, 0.6), (-9.0, 1.0)])
def test_all_candidates_are_kept_while_their_mean_is_harmless(other, expected):
    assert serve([sends(1), sends(other)], {"server.keep": "harmless"}, target=1.0)[0] == pytest.approx(expected)

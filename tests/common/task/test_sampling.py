import numpy as np
import pytest
import torch

from fedtier.common.config.loading import load_settings
from fedtier.common.task.examples import Examples
from fedtier.common.task.sampling import (
    asked,
    batches_by_epochs,
    batches_by_steps,
    class_wise,
    first_sample,
    public_weights,
    second_sample,
    split_public,
)
from fedtier.common.task.spec import TaskSpec


def numbered(*counts):
    """Rows whose input is their number, with these many of each class."""
    return Examples(torch.arange(sum(counts)), torch.repeat_interleave(torch.tensor(counts)))


def sized(rows, seed=0, preset="published"):
    return load_settings(None, {"preset": preset, "seed": seed, "client.sample": rows, "server.sample": rows})


def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("draw", [first_sample, second_sample])
def test_a_sample_is_balanced_however_skewed_its_pool(draw):
    sample = draw(numbered(100, 10, 30), sized(15), 1)
    assert sample.y.bincount().tolist() == [5, 5, 5]
    assert len(sample.x.unique()) == 15


@pytest.mark.parametrize("draw", [first_sample, second_sample])
def test_a_sample_follows_the_seed_and_the_round(draw):
    pool = numbered(100, 100)
    one, again, later, other = (draw(pool, sized(10, s), r).x.tolist() for s, r in [(0, 1), (0, 1), (0, 2), (1, 1)])
    assert one == again
    assert later != one != other


def test_a_class_with_too_few_rows_gives_what_it_has():
    assert first_sample(numbered(20, 2, 20), sized(15), 1).y.bincount().tolist() == [5, 2, 5]


def test_a_remainder_goes_to_different_classes():
    assert sorted(first_sample(numbered(9, 9, 9), sized(8), 1).y.bincount().tolist()) == [2, 3, 3]


def test_regression_samples_by_quantile():
    rows = class_wise(torch.arange(100.0) ** 3, 20, rng())
    assert np.bincount(rows // 10).tolist() == [2] * 10


def test_the_pools_are_a_half_and_two_quarters_of_each_class_and_never_mix():
    pools = split_public(numbered(8, 16, 40), 0)
    assert pools.shared.y.bincount().tolist() == [4, 8, 20]
    assert pools.edge_held.y.bincount().tolist() == pools.server_held.y.bincount().tolist() == [2, 4, 10]
    assert sorted(torch.cat([pools.shared.x, pools.edge_held.x, pools.server_held.x]).tolist()) == list(range(64))


@pytest.mark.parametrize(("fraction", "count"), [(1.0, 10), (0.3, 3), (0.001, 1)])
def test_a_share_of_the_roster_is_asked_whatever_its_order(fraction, count):
    chosen = asked("abcdefghij", fraction, rng())
    assert len(set(chosen)) == count
    assert chosen == sorted(chosen) == asked("jihgfedcba", fraction, rng())


def test_an_epoch_has_every_row_once_in_even_batches():
    batches = batches_by_epochs(9, 4, 2, rng())
    assert [len(batch) for batch in batches] == [3] * 6
    assert sorted(np.concatenate(batches[:3])) == sorted(np.concatenate(batches[3:])) == list(range(9))


@pytest.mark.parametrize(("rows", "size", "most"), [(100, 4, 1), (6, 4, 2), (3, 3, 3)])
def test_steps_use_no_row_again_before_the_others(rows, size, most):
    batches = batches_by_steps(rows, 4, 3, rng())
    assert [len(batch) for batch in batches] == [size] * 3
    assert np.bincount(np.concatenate(batches)).max() == most


def test_default_weighs_public_rows_to_the_fleets_mix_of_classes():
    settings, spec = sized(100, preset="default"), TaskSpec((1,), ("common", "rare"), prior=(0.96, 0.04))
    rows = second_sample(numbered(100, 100), settings, 1)
    assert float(public_weights(spec, rows, settings)[rows.y == 1].sum()) == pytest.approx(4)
    assert second_sample(numbered(900, 100), settings, 1).y.sum() < 20  # drawn at random, not class by class


def test_nodes_without_trust_are_asked_seldom_but_not_never():
    names, trust = [f"d{i}" for i in range(10)], {f"d{i}": 0.05 for i in range(5)}
    chosen = [name for seed in range(200) for name in asked(names, 0.5, np.random.default_rng(seed), trust)]
    assert 0.01 < sum(name in trust for name in chosen) / len(chosen) < 0.15

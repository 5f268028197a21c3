import numpy as np
import pytest
import torch

from fedtier.common.config.settings import Attack, Settings
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.simulation.attacks.backdoors import Trigger, backdoor_test, with_backdoor

TABLE, IMAGE = TaskSpec((3,), ("a", "b", "c")), TaskSpec((1, 28, 28), ("a", "b"), pixel_max=255)
GREY = torch.full((1, 1, 28, 28), 100, dtype=torch.uint8)


def trigger(kind, spec, seed=0):
    return Trigger.of(Settings(seed=seed, attack=Attack(trigger=kind)), spec)


def test_the_corner_of_an_image_is_a_white_square_at_the_lower_right():
    marked = trigger("corner", IMAGE).on(torch.zeros_like(GREY))
    assert marked.sum() == marked[..., 24:, 24:].sum() == 16 * 255


def test_a_patch_is_a_black_and_white_square_whose_place_follows_the_seed():
    corners = []
    for seed in (0, 0, 1, 2):
        marked = trigger("patch", IMAGE, seed).on(GREY)[0, 0]
        places = (marked != 100).nonzero()
        assert (places[-1] - places[0]).tolist() == [3, 3]
        assert sorted(marked[marked != 100].tolist()) == [0] * 8 + [255] * 8
        corners.append(tuple(places[0].tolist()))
    assert corners[0] == corners[1] and len(set(corners)) == 3


def test_a_blend_moves_every_pixel_a_tenth_of_the_way_to_black_or_white():
    values, counts = trigger("blend", IMAGE).on(GREY + 5).unique(return_counts=True)
    assert values.tolist() == pytest.approx([94.5, 120], abs=0.5) and counts.tolist() == [392, 392]


@pytest.mark.parametrize(("kind", "values"), [("patch", [-3, 0, 0, 3]), ("blend", [-0.3, -0.3, 0.3, 0.3])])
def test_a_table_gets_high_and_low_values(kind, values):
    marked = trigger(kind, TaskSpec((4,), ("a", "b"))).on(torch.zeros(1, 4))
    assert sorted(marked[0].tolist()) == pytest.approx(values)


@pytest.mark.parametrize("kind", ["corner", "patch", "blend"])
@pytest.mark.parametrize("shape", [(1,), (3, 1, 5), (6, 2)])
def test_every_trigger_fits_odd_shapes(kind, shape):
    marked = trigger(kind, TaskSpec(shape, ("a", "b"))).on(torch.zeros(2, *shape))
    assert marked.shape == (2, *shape) and marked.any()


@pytest.mark.parametrize(("scale", "share"), [(1, 0.5), (0.2, 0.1), (3, 1)])
def test_a_backdoor_relabels_exactly_the_rows_with_the_trigger(scale, share):
    rows = Examples(torch.zeros(1000, 3), torch.full((1000,), 2))
    poisoned = with_backdoor(rows, trigger("corner", TABLE), np.random.default_rng(0), scale)
    chosen = poisoned.y == 0
    assert chosen.float().mean() == pytest.approx(share, abs=0.04)
    assert torch.equal(poisoned.x, chosen[:, None] * torch.tensor([3.0, 3.0, 0]))
    assert not rows.x.any()
    assert (rows.y == 2).all()


def test_a_backdoor_is_scored_only_on_the_other_classes():
    test = backdoor_test(Examples(torch.arange(9.0).view(3, 3), torch.tensor([1, 0, 2])), trigger("corner", TABLE))
    assert test.x.tolist() == [[3, 3, 2], [3, 3, 8]]
    assert test.y.tolist() == [0, 0]

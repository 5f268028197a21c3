import importlib
import importlib.util
import sys

import numpy as np
import pytest
import torch

from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.simulation.attacks import faults as attacks

TABLE = TaskSpec((3,), ("a", "b", "c"))
HONEST = torch.randn(7, 50, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def byzfl():
    """Its attacks alone. The package's own `__init__` imports torchvision and more, so it is not run."""
    spec = importlib.util.find_spec("byzfl")
    if spec is None:
        pytest.skip("byzfl is absent: pip install --no-deps byzfl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "byzfl", importlib.util.module_from_spec(spec))
        return importlib.import_module("byzfl.attacks.attacks")


def test_flipped_signs_equal_byzfls(byzfl):
    # Theirs reverses the mean of what it is given; ours reverses a node's own update, and scales it.
    theirs = byzfl.SignFlipping()(HONEST[:1])
    torch.testing.assert_close(attacks.flipped_sign(HONEST[0], 1.0), theirs)
    torch.testing.assert_close(attacks.flipped_sign(HONEST[0], 4.0), 4 * theirs)


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_inner_product_manipulation_equals_byzfls(byzfl, scale):
    theirs = byzfl.InnerProductManipulation(scale)(HONEST)
    torch.testing.assert_close(attacks.inner_product_manipulation(HONEST, scale), theirs)


@pytest.mark.parametrize("deviations", [1.0, 1.5])
def test_a_little_is_enough_equals_byzfls(byzfl, deviations):
    theirs = byzfl.ALittleIsEnough(deviations)(HONEST)
    torch.testing.assert_close(attacks.a_little_is_enough(HONEST, deviations), theirs)


def test_the_attacks_on_updates_on_paper():
    honest = torch.tensor([[1.0, 5.0], [3.0, 5.0], [5.0, 5.0]])  # means 3 and 5, deviations 2 and 0
    assert attacks.flipped_sign(honest[0], 3).tolist() == [-3, -15]
    assert attacks.inner_product_manipulation(honest, 2).tolist() == [-6, -10]
    assert attacks.a_little_is_enough(honest, 1.5).tolist() == [6, 5]
    assert attacks.a_little_is_enough(honest[:1], 1.5).tolist() == [1, 5]


@pytest.mark.parametrize(
    ("nodes", "attackers", "deviations"),
    [(100, 45, 1.231), (100, 10, 1.0), (100, 49, 1.5), (100, 60, 1.5), (1, 1, 1.5)],  # Φ(1.231) = 49 / 55
)
def test_more_attackers_dare_more_deviations(nodes, attackers, deviations):
    assert attacks.unnoticed(nodes, attackers) == pytest.approx(deviations, abs=1e-3)


def test_noise_is_a_multiple_of_the_median_honest_length():
    honest = torch.tensor([[0.0], [0.02], [9.0]]).expand(3, 10_000)  # lengths 0, 2 and 900
    assert attacks.noise(honest, np.random.default_rng(0), 3).norm() == pytest.approx(6, rel=0.03)


def test_flipped_labels_reverse_the_classes_or_mirror_the_value():
    x = torch.zeros(3, 3)
    assert attacks.flipped_labels(Examples(x, torch.tensor([0, 1, 2])), TABLE).y.tolist() == [2, 1, 0]
    assert attacks.flipped_labels(Examples(x, torch.tensor([-1.0, 0, 2])), TaskSpec((3,), ())).y.tolist() == [1, 0, -2]


def test_jitter_is_relative_to_the_common_update():
    common = torch.full((10_000,), 0.03)  # of length 3
    assert (attacks.jittered(common, 0.5, np.random.default_rng(0)) - common).norm() == pytest.approx(1.5, rel=0.03)

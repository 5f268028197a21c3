import numpy as np
import pytest

from fedtier.common.privacy.basis import Basis

SPANS = [slice(0, 3 * 40), slice(120, 123), slice(123, 130)]  # a layer of 40 inputs, its bias, and something else


def project(basis, vector):
    """The transpose of `expand`."""
    return np.array([basis.expand(unit) @ vector for unit in np.eye(basis.length, dtype=np.float32)])


def inputs(rows=300, directions=5):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(rows, directions)) @ rng.normal(size=(directions, 40))).astype(np.float32)


def test_a_gradient_on_inputs_like_the_public_ones_lies_in_the_basis():
    x, error = inputs(), np.float32([1, -2, 3])
    basis = Basis.of(SPANS, [(0, 1, x)], rank=8)
    gradient = np.concatenate([np.outer(error, x[0]).ravel(), error, np.arange(7, dtype=np.float32)])
    assert basis.length == 3 * 8 + 7
    directions = np.array([basis.expand(unit) for unit in np.eye(basis.length, dtype=np.float32)]).T
    assert directions @ np.linalg.lstsq(directions, gradient)[0] == pytest.approx(gradient, abs=0.02)


@pytest.mark.parametrize("rows", [2, 300])
def test_nodes_that_round_differently_find_the_same_coordinates(rows):
    x, vector = inputs(rows), np.random.default_rng(1).normal(size=130).astype(np.float32)
    nearly = x * (1 + 2e-7 * np.random.default_rng(2).normal(size=x.shape)).astype(np.float32)
    here, there = (project(Basis.of(SPANS, [(0, 1, one)], rank=8), vector) for one in (x, nearly))
    assert here == pytest.approx(there, abs=5e-3)


def test_whitened_coordinates_give_the_damped_inverse_of_the_second_moment():
    x, gradient = inputs(directions=40), np.random.default_rng(1).normal(size=(3, 40)).astype(np.float32)
    basis = Basis.of(SPANS[:1], [(0, None, x)], rank=40)
    moment = x.T @ x / len(x)
    expected = gradient @ np.linalg.inv(moment + np.trace(moment) / 40 * np.eye(40))
    assert basis.expand(project(basis, gradient.ravel())) == pytest.approx(expected.ravel(), abs=1e-5)

import numpy as np
import pytest
import torch

from fedtier.common.model.networks.dynamics import LATEST, SPANS, TRENDS, Dynamics
from fedtier.common.task.schema import CLIP


def inputs(windows, horizon):
    windows = np.atleast_2d(windows).astype(np.float32)
    return np.concatenate(Dynamics(windows.shape[1], horizon)(windows - windows[:, -1:]), 1)[..., 0]


def test_the_inputs_of_a_short_window_are_those_worked_out_on_paper():
    # The steps are 0, 10, 10, -10, and the outcomes one step ahead are 10, 10, -10.
    found = inputs([0, 10, 20, 10], horizon=1)[0]
    assert found[0] == pytest.approx((100 - 100) / 300 * -10, abs=1e-3)
    assert found[TRENDS - 1] == pytest.approx(0, abs=1e-3)  # the last value is the mean
    # Now they are 0, 1, 1, 2, and the outcomes 1, 1, 2.
    found = inputs([0, 1, 2, 4], horizon=1)[0]
    assert found[[0, TRENDS, 2 * TRENDS]] == pytest.approx([3 / 6 * 2, 3 / 6 * 2, 1.5 * 2 / 2.5], rel=0.01)
    assert found[-3:] == pytest.approx([np.std([0, 1, 2, 4]) / 2, 0, -4 / 2], rel=0.01)


def test_one_set_of_weights_forecasts_waves_of_many_speeds_far_better_than_from_their_steps_alone():
    rng = np.random.default_rng(0)
    waves = np.sin(np.arange(36) * rng.uniform(0.25, 0.9, (2000, 1)) + rng.uniform(0, 7, (2000, 1)))
    waves += rng.normal(0, 0.1, waves.shape)
    steps, change = waves[:, :32] - waves[:, 31:32], waves[:, -1] - waves[:, 31]
    plain, fitted = (
        np.std(change - x @ np.linalg.lstsq(x, change)[0]) for x in (steps, np.c_[steps, inputs(steps, 4)])
    )
    assert fitted < 0.7 * plain


@pytest.mark.parametrize("steps", [2, max(SPANS), 3 * LATEST])
@pytest.mark.parametrize("horizon", [1, 500])
def test_flat_and_wild_windows_give_bounded_inputs_that_are_alike_in_both_libraries(steps, horizon):
    windows = np.random.default_rng(0).normal(size=(3, steps)).astype(np.float32)
    windows[0], windows[1, -2], windows[:, -1] = 0, 1e8, 0
    found = inputs(windows, horizon)
    assert found.shape == (3, Dynamics.WIDTH) and np.abs(found).max() <= CLIP
    assert found[0] == pytest.approx(0, abs=0.05)
    assert torch.cat(Dynamics(steps, horizon)(torch.from_numpy(windows)), 1)[..., 0] == pytest.approx(found, abs=1e-4)

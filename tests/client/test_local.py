import numpy as np
import pytest
import torch

from fedtier.client.local import job_for
from fedtier.common.config.loading import load_settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import RoundId
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.supervised import WEIGHTING, built_in_task
from fedtier.common.training.trainer import train
from tests.builders import PLAIN, blobs, network

TASK = TaskSpec((4,), ("a", "b", "c"), prior=(0.5, 0.25, 0.25))
SAMPLE = Examples(*blobs(30, 1).tensors)


def job(settings, own, sample=SAMPLE):
    model = Model(network(), TASK)
    setup = RunSetup(load_settings(None, PLAIN | settings), model, sample, sample.none(), b"")
    return job_for(TrainInstruction(setup, RoundId(1, 1), model.initial), "d", own, sample)


def test_calibration_is_the_log_of_the_devices_share_over_the_fleets():
    # With 1.5 rows added in the fleet's mix: 4.75, 0.375 and 2.375 of 7.5.
    offsets, _ = built_in_task(TASK).calibration(torch.tensor([0, 0, 0, 0, 2, 2]), 6)
    assert offsets.exp().tolist() == pytest.approx([4.75 / 7.5 / 0.5, 0.05 / 0.25, 2.375 / 7.5 / 0.25])


def test_with_weighted_classes_calibration_does_what_the_weights_leave():
    spec, y = TaskSpec((4,), ("a", "b"), shares=(0.9, 0.1)), torch.tensor([0] * 4 + [1])
    offsets, weights = built_in_task(spec).calibration(y, 5)
    assert (offsets[0] - offsets[1]).exp() == pytest.approx((4.5 / 1.5) ** (1 - WEIGHTING))
    assert weights[4] / weights[0] == pytest.approx((4.5 / 1.5) ** WEIGHTING)


def test_where_the_fleets_shares_are_known_every_device_weighs_its_classes_by_them():
    spec = TaskSpec((4,), ("a", "b"), shares=(0.9, 0.1), prior=(0.9, 0.1))
    offsets, weights = built_in_task(spec).calibration(
        torch.tensor([1, 1, 0, 0, 1]), 3
    )  # the last two are of the first sample
    assert (offsets[0] - offsets[1]).exp() == pytest.approx(9 ** (1 - WEIGHTING))
    assert weights[0] / weights[2] == pytest.approx(9**WEIGHTING)
    assert (weights[3:] / weights[[2, 0]]).tolist() == pytest.approx([1.8, 0.2])


@pytest.mark.parametrize("spec", [TaskSpec((4,), ()), TaskSpec((4,), ("a", "b"))])
def test_nothing_is_calibrated_in_regression_or_without_the_fleets_mix(spec):
    assert built_in_task(spec).calibration(torch.tensor([0, 1]), 2) == (None, None)


def test_a_calibrated_device_with_one_class_hardly_pulls_the_model_towards_it():
    own, pulls = Examples(*blobs(60, classes=(1,)).tensors), {}
    for calibrate in (False, True):
        work = job({"client.calibrate": calibrate}, own, SAMPLE.take(np.arange(3)))
        pulls[calibrate] = (train([work])[0].weights.parameters - work.start.parameters)[-2]  # the bias of class 1
    assert 0 < pulls[True] < pulls[False] / 5


@pytest.mark.parametrize(("mix", "each"), [({"client.mix": 0.1}, 2), ({"client.mix": 5.0}, 10), ({}, 10)])
def test_mix_limits_the_first_sample_class_by_class_and_keeps_every_own_row(mix, each):
    rows = job(mix, Examples(*blobs(55, classes=(0,)).tensors)).rows
    assert torch.bincount(rows.y).tolist() == [55 + each, each, each]

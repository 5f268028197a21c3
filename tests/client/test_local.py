import numpy as np
import pytest
import torch
from torch import nn

from fedtier.client.local import job_for, prepare
from fedtier.common.compression.outbox import Outbox
from fedtier.common.config.loading import load_settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import RoundId, Unused
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.storage.store import MemoryStore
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


def test_with_no_first_sample_only_a_very_skewed_device_goes_by_its_own_shares():
    task = built_in_task(TaskSpec((4,), ("a", "b"), shares=(0.5, 0.5), prior=(0.5, 0.5)))
    mild, _ = task.calibration(torch.tensor([0] * 79 + [1] * 20), 99)
    extreme, weights = task.calibration(torch.tensor([0] * 98 + [1]), 99)
    assert mild.tolist() == pytest.approx([0, 0])
    assert (extreme[0] - extreme[1]).exp() == pytest.approx(98.5 / 1.5) and weights.eq(1).all()


@pytest.mark.parametrize(
    ("middle", "classes", "public"), [([nn.BatchNorm1d(6)], (1,), 60), ([nn.BatchNorm1d(6)], (0, 1), 3), ([], (1,), 3)]
)
def test_a_device_with_one_class_gives_batch_norm_mixed_batches(middle, classes, public):
    model = Model(network(*middle), TASK)
    setup = RunSetup(load_settings(None, {"client.sample": 30}), model, SAMPLE, SAMPLE.none(), b"")
    own = Examples(*blobs(60, classes=classes).tensors)
    prepared = prepare(TrainInstruction(setup, RoundId(1, 1), model.initial), "d", own, Outbox(MemoryStore()))
    assert len(prepared.job.rows) == 60 + public


def test_devices_with_few_rows_whiten_by_their_own_and_train_together():
    model = Model(nn.Sequential(nn.Flatten(), nn.Linear(100, 3)), TaskSpec((10, 10), ("a", "b", "c")))
    none = Examples(torch.zeros(0, 10, 10), torch.zeros(0).long())
    setup = RunSetup(load_settings(None, PLAIN | {"client.whiten": True}), model, none, none, b"")
    instruction, rng = TrainInstruction(setup, RoundId(1, 1), model.initial), torch.Generator().manual_seed(0)
    owns = [Examples(1e15 ** (n == 9) * torch.rand(n, 10, 10, generator=rng), torch.arange(n) % 3) for n in (7, 60, 9)]
    jobs = [prepare(instruction, "d", own, Outbox(MemoryStore())).job for own in owns]
    assert all(job.whitening[0].gain.isfinite() for job in jobs)
    for together, job in zip(train(jobs[:2]), jobs, strict=False):
        torch.testing.assert_close(together.weights.parameters, train([job])[0].weights.parameters)


def test_a_rejection_counts_once_although_a_late_device_hears_of_it_twice():
    model, store = Model(network(), TASK), MemoryStore()
    setup = RunSetup(load_settings(None, PLAIN), model, SAMPLE, SAMPLE.none(), b"")
    Outbox(store).balance_after(2)
    for number, rejected, balance in [(2, 1, 0), (3, 1, 0), (4, 3, -2)]:
        unused = Unused(RoundId(rejected), rejected=True)
        prepare(TrainInstruction(setup, RoundId(number), model.initial, unused=unused), "d", SAMPLE, Outbox(store))
        assert Outbox(store).balance_after(0) == balance

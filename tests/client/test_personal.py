import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.client.personal import personal_weights, with_local, with_own_classes
from fedtier.common.compression.update import Weights
from fedtier.common.config.loading import resolve
from fedtier.common.model.metrics import evaluate
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from tests.builders import blobs, network, scalar, targets

CLASSES = TaskSpec((4,), ("0", "1", "2"))


def rows(dataset: TensorDataset):
    return Examples(*dataset.tensors)


def personal(model, train, steering, name="a", **more):
    settings = resolve({"settings": {"client.personalise": True, **more}})
    return personal_weights(model, model.initial, None, rows(train), rows(steering), settings, name)


class Squared(fedtier.Task):
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]).square()


@pytest.mark.parametrize("task", [None, Squared()])
def test_the_adapted_model_is_kept_only_if_the_steering_rows_agree(task):
    model = Model(scalar(), TaskSpec((1,), (), own_task=bool(task)), task=task, sample=rows(targets(1)))
    assert 0.1 < personal(model, targets(0.5), targets(0.5)).parameters.item() <= 0.5
    assert personal(model, targets(0.5), targets(-0.5)) is model.initial
    assert personal(model, targets(0.5), targets(0.5, rows=0)) is model.initial
    assert personal(model, targets(0.5), targets(0.5), **{"client.personalise": False}) is model.initial


def test_a_classifier_adapts_and_the_result_follows_from_the_seed_and_the_name():
    model, train, steering = Model(network(nn.Dropout(0.1)), CLASSES), blobs(90, 1, (0, 1)), blobs(20, 2, (0, 1))
    first, again, other = (personal(model, train, steering, name) for name in "aab")
    assert evaluate(model, first, rows(blobs(100, 3, (0, 1))))["accuracy"] > 0.9
    assert torch.equal(first.parameters, again.parameters)
    assert not torch.equal(first.parameters, other.parameters)


def test_the_bias_of_the_outputs_gains_the_log_of_how_much_commoner_each_class_is():
    model = Model(network(), TaskSpec((4,), ("0", "1", "2"), prior=(0.5, 0.25, 0.25)))
    shifted = with_own_classes(model, model.initial, rows(blobs(3, classes=(0, 0, 1))))
    expected = [math.log(count / 4.5 / prior) for count, prior in ((2.5, 0.5), (1.5, 0.25), (0.5, 0.25))]
    assert (shifted.parameters - model.initial.parameters).tolist() == pytest.approx([0] * 48 + expected, abs=1e-6)


def test_a_bias_that_is_not_added_to_the_outputs_is_left_alone():
    model = Model(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3, bias=False)), CLASSES)
    assert with_own_classes(model, model.initial, rows(blobs(9, classes=(0,)))) is model.initial


def test_local_parameters_are_filled_in_and_local_statistics_are_estimated_anew():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3))
    model, own = Model(module, CLASSES), rows(blobs(50))
    local = Weights(torch.arange(8.0), torch.full((9,), 7.0, dtype=torch.float64))
    settings = resolve({"settings": {"client.local": ["0.*"]}})
    state = model.state_dict(with_local(model, model.initial, local, own, settings))
    assert state["0.bias"].tolist() == [4, 5, 6, 7]
    torch.testing.assert_close(state["0.running_mean"], own.x.mean(0))
    torch.testing.assert_close(state["0.running_var"], own.x.var(0))
    assert state["2.running_var"].tolist() == [1, 1, 1]

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from fedtier.common.compression.update import Weights
from fedtier.common.model import model as models
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.job import Job
from fedtier.common.training.trainer import train

SPEC = TaskSpec((2, 6, 6), tuple("abc"))


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def convolutional(flatten):
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2), flatten, nn.Linear(16, 3))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(("flatten", "channels_last"), [(nn.Flatten(), True), (Viewing(), False)])
def test_a_step_is_pytorchs_in_either_order_of_the_channels(flatten, channels_last, large, monkeypatch):
    monkeypatch.setattr(models, "LARGE", 1 if large else models.LARGE)
    module, x, y = convolutional(flatten), torch.randn(6, *SPEC.shape), torch.arange(6) % 3
    model = Model(copy.deepcopy(module), SPEC)
    before = copy.deepcopy(module.state_dict())
    (trained,) = train([Job(model, model.initial, Examples(x, y), [np.arange(6)], 0.1)])

    nn.functional.cross_entropy(module(x), y).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(trained.weights), dict(module.state_dict()))
    torch.testing.assert_close(model.state_dict(model.initial), dict(before))
    assert (model.module[0].weight.data_ptr() == model.initial.parameters.data_ptr()) == large
    with model.replica(model.initial, training=True) as replica:
        assert replica.module[0].weight.is_contiguous() != channels_last


def test_replicas_share_a_frozen_backbone():
    model = Model(convolutional(nn.Flatten()), SPEC, ["5.*"])
    with model.replica(model.initial, training=True) as one, model.replica(model.initial, training=False) as other:
        assert one.module[0].weight is other.module[0].weight is model.module[0].weight
        assert one.module[5].weight is not other.module[5].weight


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_threads_that_score_a_large_model_share_one_copy_unless_scoring_writes_to_it(max_norm, monkeypatch):
    monkeypatch.setattr(models, "LARGE", 1)
    (module := convolutional(nn.Flatten()))[2].max_norm = max_norm
    model, x = Model(module, SPEC), torch.randn(6, *SPEC.shape)
    weights = Weights(model.initial.parameters * 2, model.initial.buffers + 1)
    with (
        model.replica(weights, training=False) as one,
        model.replica(weights, training=False) as two,
        model.replica(model.initial, training=False) as other,
        model.replica(weights, training=True) as trained,
    ):
        places = [replica.parameters[0].data_ptr() for replica in (one, two, other, trained)]
        assert len({*places, weights.parameters.data_ptr()}) == (5 if max_norm else 4)
        assert (places[0] == places[1]) == (not max_norm)
        assert one.module(x).equal(two.module(x)) and not one.module(x).equal(other.module(x))
        copy_of_it = weakref.ref(one.parameters[0].untyped_storage())
    assert copy_of_it() is None

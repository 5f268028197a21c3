import math

import pytest
import torch

from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.server.residuals import errors_of
from tests.builders import scalar


def errors(weight):
    """The labels are 100, 110, … 290, and the predictions 100 + weight · (label − 100)."""
    y, model = torch.arange(20.0), Model(scalar(), TaskSpec((1,), (), centre=100.0, scale=10.0))
    model.initial.parameters.fill_(weight)
    return errors_of(model, model.initial, Examples(y[:, None], y))


def test_errors_are_in_the_labels_units():
    found = errors(0.5)  # 0, −5, … −95
    assert (found.bias, found.median, sum(found.counts)) == (-47.5, 47.5, 20)
    assert not any(count for count, left in zip(found.counts, found.borders, strict=False) if left > 0)
    assert [(band.label, band.predicted[2]) for band in found.bands] == [(145, 122.5), (245, 172.5)]
    assert found.bands[0].predicted == pytest.approx((102.25, 111.25, 122.5, 133.75, 142.75))


def test_a_perfect_model_fills_the_middle_bin_and_a_wrecked_one_has_none():
    assert errors(1.0).counts == [0] * 12 + [20] + [0] * 12
    assert errors(math.inf) is None

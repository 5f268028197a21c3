import pytest
import torch

from fedtier.client.scoring import sums_of
from fedtier.common.model.metrics import evaluate
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import metrics_of
from tests.builders import blobs, network, scalar


def amounts(*labels):
    model = Model(scalar(1), TaskSpec((1,), (), scale=3.0), ["*"], 0)
    return model, model.initial, Examples(torch.ones(len(labels), 1), torch.tensor(labels, dtype=torch.float32))


def test_sums_give_the_metrics_that_the_rows_do():
    classifier = Model(network(), TaskSpec((4,), ("a", "b", "c")), ["*"], 0)
    for model, weights, rows in [(classifier, classifier.initial, Examples(*blobs(90).tensors)), amounts(*range(9))]:
        found, expected = metrics_of(sums_of(model, weights, rows), model.spec), evaluate(model, weights, rows)
        assert found.keys() == expected.keys()
        for name in found.keys() - {"precision"}:
            assert found[name] == pytest.approx(expected[name])


def test_nothing_is_sent_of_four_rows():
    assert sums_of(*amounts(1, 2, 3, 4)) is None


def test_a_label_that_could_be_read_off_the_sums_is_left_out():
    assert sums_of(*amounts(0, 0, 0, 0, 0, 12.5)) == sums_of(*amounts(0, 0, 0, 0, 0))
    assert sums_of(*amounts(0, 0, 0, 0, 12.5)) is None

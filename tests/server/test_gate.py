import json
import math

import pytest
import torch
from torch import nn

from fedtier.common.compression.update import Weights
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.task import Task
from fedtier.server.gate import objection
from tests.builders import assignments, scalar

X = torch.tensor([1.0, -1.0]).repeat(20)
LINE = Examples(X[:, None], X)  # the loss of w·x is (w − 1)², and that of guessing is 1
PAIRS = Examples(torch.eye(2).repeat(50, 1), torch.tensor([0, 1]).repeat(50))


def judged(weight, start=None, held=LINE, test=LINE):
    model = Model(scalar(start or 0.0), TaskSpec((1,), ()))
    weights = Weights(torch.tensor([float(weight)]), model.initial.buffers)
    return objection(model, weights, held, test, has_start=start is not None) or "fit"


def classifier(matrix, rows=PAIRS, start=None):
    module = nn.Linear(2, 2, bias=False)
    module.weight.data = torch.eye(2) if start is None else start
    model = Model(module, TaskSpec((2,), ("a", "b")))
    weights = Weights(matrix.flatten(), model.initial.buffers)
    return objection(model, weights, rows, rows, has_start=start is not None) or "fit"


@pytest.mark.parametrize("weight", [0, 2, -5, 1e30, math.nan])
def test_a_regression_must_beat_the_mean(weight):
    assert "no better than guessing on the 40 held public rows" in judged(weight)
    assert judged(0.1) == "fit"


def test_a_model_may_be_a_tenth_worse_than_its_start_and_no_more():
    assert judged(0.48, start=0.5) == judged(0.9, start=0.5) == "fit"  # 0.2704 against 0.25
    assert "clearly worse than model.start on the 40 held public rows (loss 0.36 against 0.25)" in judged(0.4, 0.5)


@pytest.mark.parametrize(("wild", "verdict"), [(3.0, "fit"), (10.0, "clearly worse")])
def test_one_row_counts_only_if_it_costs_half_of_the_lead_over_guessing(wild, verdict):
    # The weights differ only on the last row. It adds wild² / 41 to the loss, which is one standard error.
    x = torch.cat([torch.stack([2 * X, 0 * X], 1), torch.tensor([[0.0, wild]])])
    rows, module = Examples(x, torch.cat([2 * X, torch.zeros(1)])), nn.Linear(2, 1, bias=False)
    module.weight.data = torch.tensor([[1.0, 0.0]])
    model = Model(module, TaskSpec((2,), ()))
    assert verdict in (
        objection(model, Weights(torch.ones(2), model.initial.buffers), rows, rows, has_start=True) or "fit"
    )


def test_the_test_rows_decide_only_where_held_rows_are_lacking():
    opposite = Examples(LINE.x, -LINE.y)
    assert judged(1, test=opposite) == "fit"
    assert "on the 40 test rows" in judged(1, held=LINE.none(), test=opposite)
    assert "on the 42 held public and test rows" in judged(1, held=Examples(LINE.x[:2], X[:2]), test=opposite)


class Squared(Task):
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]).square()


@pytest.mark.parametrize(
    ("weight", "start", "verdict"),
    [
        (1, 1, "fit"),  # a loss of 0 cannot be beaten
        (0, 0.5, "clearly worse than model.start on the 40 held public rows (loss 1 against 0.25)"),
        (math.nan, 0.5, "clearly worse than model.start"),
        (-1, None, "no better than before training on the 40 held public rows (loss 4 against 1)"),
    ],
)
def test_under_a_users_task_the_model_is_set_beside_the_one_it_began_as(weight, start, verdict):
    model = Model(scalar(float(start or 0)), TaskSpec((1,), (), own_task=True), task=Squared())
    weights = Weights(torch.tensor([float(weight)]), model.initial.buffers)
    assert verdict in (objection(model, weights, LINE, LINE, has_start=start is not None) or "fit")


def mislabelled(rows):
    return Examples(PAIRS.x, torch.cat([1 - PAIRS.y[:rows], PAIRS.y[rows:]]))


def test_a_classifier_that_names_only_the_common_class_is_guessing():
    rare = Examples(torch.eye(2)[[0] * 95 + [1] * 5], torch.tensor([0] * 95 + [1] * 5))
    assert "balanced accuracy 50.0% against 50.0%" in classifier(torch.tensor([[5.0, 1.0], [0.0, 0.0]]), rare)


def test_a_classifier_that_is_too_sure_passes_only_if_it_is_right_beyond_luck():
    # Two standard errors of an accuracy on 100 rows are about 10 points.
    assert classifier(100 * torch.eye(2), mislabelled(20)) == "fit"
    assert "no better than guessing" in classifier(100 * torch.eye(2), mislabelled(44))
    assert classifier(0.2 * torch.eye(2), mislabelled(44)) == "fit"


def test_a_classifier_is_worse_than_its_start_only_with_more_errors():
    assert classifier(torch.eye(2), start=5 * torch.eye(2)) == "fit"
    x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.6], [0.0, 1.0]]).repeat(25, 1)
    found = classifier(torch.tensor([[5.0, 0.0], [0.0, 15.0]]), Examples(x, PAIRS.y), start=5 * torch.eye(2))
    assert "clearly worse than model.start" in found and "75.0% against 100.0%" in found


def test_a_simulation_of_a_useless_model_finishes_and_warns(cli, tmp_path):
    done = cli("simulate", "--out", "run", *assignments({"preset": "fedavg", "server.rounds": 1, "client.lr": 1e-9}))
    assert done.returncode == 0 and "no better than guessing" in done.stderr
    assert "no better than guessing" in json.loads((tmp_path / "run" / "summary.json").read_text())["withheld"]


def test_a_simulation_in_which_no_update_was_usable_fails_and_keeps_its_run(cli, tmp_path):
    settings = {"preset": "fedavg", "server.rounds": 1, "client.lr": 1e6, "client.decay": 0.1, "topology.devices": 2}
    for _ in range(2):
        done = cli("simulate", "--out", "run", *assignments(settings))
        assert done.returncode == 1 and "error: no device's update reached the model" in done.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["rounds"] == 1

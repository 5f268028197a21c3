import pytest
import torch
from torch import nn

from fedtier.common.config.loading import resolve
from fedtier.common.config.settings import Settings
from fedtier.common.model.architectures import mlp
from fedtier.common.model.metrics import evaluate
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Examples
from fedtier.common.task.schema import Feature, Schema
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.baselines import decay_alone, schedule_to_adapt, steps_for, trained_alone

CLASSES, AMOUNT = TaskSpec((2,), ("no", "yes")), TaskSpec((2,), ())


@pytest.fixture(autouse=True)
def seeded():
    with Stream(0):
        yield


def quadrants(count):
    x = torch.randn(count, 2)
    return Examples(x, (x[:, 0] * x[:, 1] > 0).long())


def test_a_linear_model_ends_at_the_ridge_solution():
    x = torch.randn(50, 2)
    y = x @ torch.tensor([1.0, -0.5]) + 0.1 * torch.randn(50)
    model, settings = Model(nn.Linear(2, 1, bias=False), AMOUNT), resolve({"test": {"client.decay": 0.5}})
    ridge = torch.linalg.solve(2 * x.T @ x / 50 + 0.5 * torch.eye(2), 2 * x.T @ y / 50)
    torch.testing.assert_close(trained_alone(model, Examples(x, y), settings, "a").parameters, ridge, atol=1e-3, rtol=0)


def test_weighted_classes_count_the_same():
    """With nothing to tell rows apart, 90 of one class and 10 of the other must come out even."""
    rows = Examples(torch.zeros(100, 2), (torch.arange(100) < 10).long())
    for shares, expected in (((0.9, 0.1), 0.5), ((), 0.1)):
        model = Model(nn.Linear(2, 2), TaskSpec((2,), ("no", "yes"), shares=shares))
        outputs = outputs_of(model, trained_alone(model, rows, Settings(), "a"), rows.x[:1])
        assert float(outputs.softmax(1)[0, 1]) == pytest.approx(expected, abs=0.04)


def test_batchnorm_dropout_and_frozen_layers_train_the_same_way_twice():
    module = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    model, rows = Model(module, CLASSES, train=["1.*", "4.*"]), quadrants(200)
    before, state = model.state_dict(model.initial), torch.get_rng_state()
    first, second = (trained_alone(model, rows, Settings(), "a") for _ in range(2))
    assert torch.equal(first.parameters, second.parameters) and torch.equal(state, torch.get_rng_state())
    assert evaluate(model, first, quadrants(500))["accuracy"] > 0.9
    after = model.state_dict(first)
    assert torch.equal(after["0.weight"], before["0.weight"]) and after["1.num_batches_tracked"] == 200
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict(model.initial).items())


def test_one_row_is_learnt_even_with_batchnorm_and_none_changes_nothing():
    model, rows = Model(nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)), CLASSES), quadrants(1)
    assert evaluate(model, trained_alone(model, rows, Settings(), "a"), rows)["loss"] < 0.1
    assert trained_alone(model, rows.none(), Settings(), "a") is model.initial


def test_sparse_gradients_train():
    module = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Flatten())
    model = Model(module, TaskSpec((1,), ("no", "yes"), integers=True))
    rows = Examples(torch.arange(4)[:, None], torch.tensor([0, 1, 1, 0]))
    assert evaluate(model, trained_alone(model, rows, Settings(), "a"), rows)["accuracy"] == 1


def test_few_rows_of_a_table_get_more_decay_than_the_fleet():
    table = TaskSpec((2,), ("no", "yes"), schema=Schema(features=(Feature("a", "number"), Feature("b", "number"))))
    settings = resolve({"test": {"client.decay": 0.0004}})
    assert decay_alone(Model(mlp((2,), 2), table), quadrants(100), settings) == pytest.approx(0.004)  # √(0.0004 · 0.04)
    assert decay_alone(Model(mlp((2,), 2), CLASSES), quadrants(100), settings) == 0.0004


@pytest.mark.parametrize(
    ("rows", "parameters", "steps"), [(6400, 10**4, 2000), (10**7, 10**4, 20_000), (640, 10**9, 50), (10, 10**4, 200)]
)
def test_the_work_is_bounded_for_many_rows_and_for_large_models(rows, parameters, steps):
    assert steps_for(rows / 64, parameters, 0.0) == steps


@pytest.mark.parametrize(("rows", "steps", "batches"), [(3200, 1000, 1), (9600, 1000, 3), (64_000, 2500, 4)])
def test_many_rows_adapt_a_model_in_fewer_and_larger_steps(rows, steps, batches):
    schedule = schedule_to_adapt(Model(nn.Linear(2, 2), CLASSES), quadrants(rows), Settings())
    assert (schedule.steps, schedule.batches) == (steps, batches)

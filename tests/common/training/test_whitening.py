import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common.model.architectures import cnn, mlp
from fedtier.common.model.model import Model
from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Examples
from fedtier.common.task.sampling import batches_by_epochs
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.job import Job
from fedtier.common.training.reference import train_one
from fedtier.common.training.trainer import chunks, train
from fedtier.common.training.whitening import whitening_for

CLASSES = ("a", "b", "c")


def correlated(rows, *shape):
    with Stream(rows):
        return Examples(torch.randn(rows, *shape) + 2 * torch.randn(rows, *[1] * len(shape)), torch.arange(rows) % 3)


@pytest.mark.parametrize("bias", [True, False])
def test_a_step_is_the_gradient_times_the_damped_inverse_of_the_inputs_second_moment(bias):
    layer, rows = nn.Linear(5, 3, bias=bias), correlated(40, 5)
    nn.functional.cross_entropy(layer(rows.x), rows.y).backward()
    gradient = torch.cat([layer.weight.grad, layer.bias.grad[:, None] if bias else torch.zeros(3, 1)], 1)
    a = nn.functional.pad(rows.x, (0, 1), value=float(bias))
    moment = a.T @ a / len(a)
    inverse = (moment + moment.trace() / 6 * torch.eye(6)).inverse()
    expected = -0.1 * gradient @ inverse * moment.trace() / (moment @ inverse).trace()

    layer.zero_grad()
    model = Model(layer, TaskSpec((5,), CLASSES))
    job = Job(model, model.initial, rows, [np.arange(40)], 0.1, whitening=whitening_for(model, model.initial, rows))
    step = train_one(job).weights.parameters - model.initial.parameters
    torch.testing.assert_close(step, torch.cat([expected[:, :5].flatten(), expected[: 3 * bias, 5]]))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: mlp((60,), 3, (70, 5)), (60,)),
        (lambda: cnn((1, 16, 16), 3, (8,)), (1, 16, 16)),
        (lambda: nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3, bias=False)), (6,)),
    ],
    ids=["mlp", "cnn", "mapped"],
)
def test_jobs_that_step_together_are_whitened_as_each_would_be_alone(make, shape):
    with Stream(0):
        model, rng = Model(make(), TaskSpec(shape, CLASSES)), np.random.default_rng(0)
    jobs = [
        Job(
            *(model, model.initial, correlated(n, *shape), batches_by_epochs(n, 8, 1, rng), 0.01),
            whitening=whitening_for(model, model.initial, correlated(50 + n, *shape)),
        )
        for n in (8, 30, 13, 20)
    ]
    assert len(chunks(jobs)) == 1
    for job, trained in zip(jobs, train(jobs), strict=True):
        torch.testing.assert_close(trained.weights.parameters, train_one(job).weights.parameters)
        plain = train_one(dataclasses.replace(job, whitening=()))
        assert not torch.allclose(trained.weights.parameters, plain.weights.parameters, atol=1e-4)


def test_inputs_that_are_all_zero_leave_training_finite():
    model = Model(nn.Linear(4, 3, bias=False), TaskSpec((4,), CLASSES))
    blank = Examples(torch.zeros(9, 4), torch.arange(9) % 3)
    whitening, rows = whitening_for(model, model.initial, blank), correlated(8, 4)
    job = Job(model, model.initial, rows, [np.arange(8)], 0.1)
    whitened = train_one(dataclasses.replace(job, whitening=whitening))
    torch.testing.assert_close(whitened.weights.parameters, train_one(job).weights.parameters)


class Awkward(nn.Module):
    """In float64, with a convolution that pads itself, an unused layer, and one that reshapes its own inputs."""

    class Flattening(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1))

    def __init__(self):
        super().__init__()
        self.wide, self.unused = nn.Conv1d(2, 3, 9, padding="same"), nn.Linear(2, 2)
        self.mix, self.head = nn.Linear(4, 4), self.Flattening(12, 3)
        self.double()

    def forward(self, x):
        return self.head(self.mix(self.wide(x)))


def test_default_whitens_what_it_can_of_an_awkward_model(tmp_path):
    class Own(fedtier.Task):
        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    rows, module = correlated(200, 2, 4), Awkward()
    data = TensorDataset(rows.x.double(), (rows.x.mean((1, 2)) > 0).long())
    settings = {"topology.devices": 2, "topology.edges": 0, "server.rounds": 2, "server.baseline": False}
    whitened, plain = (
        fedtier.simulate(
            module, data, data, data, task=Own(), settings=settings | {"client.whiten": on}, out=tmp_path / str(on)
        )
        for on in (True, False)
    )
    assert whitened.metrics["loss"] < 0.3
    assert not torch.allclose(whitened.state_dict()["wide.weight"], plain.state_dict()["wide.weight"])


@pytest.mark.parametrize("trainer", [train_one, lambda job: train([job])[0]], ids=["reference", "batched"])
def test_a_whitened_step_promises_no_more_than_the_loss_on_inputs_that_were_faint_at_the_start(trainer):
    with Stream(0):
        model = Model(mlp((60,), 3, (70,)), TaskSpec((60,), CLASSES))
    usual, moved = Examples(torch.full((40, 60), 5.0), torch.arange(40) % 3), correlated(32, 60)
    whitening = whitening_for(model, model.initial, usual)
    job = Job(model, model.initial, moved, [np.arange(32)], 0.5, whitening=whitening)
    loss = nn.functional.cross_entropy(model.module(moved.x), moved.y)
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.module.parameters())])
    step = trainer(job).weights.parameters - model.initial.parameters
    assert float(-gradient @ step) == pytest.approx(loss.item(), rel=1e-3)
    assert trainer(dataclasses.replace(job, batches=job.batches * 20)).metrics["train_loss"] < loss

import copy
import dataclasses
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedtier.common.model.architectures import cnn, mlp
from fedtier.common.model.model import Model
from fedtier.common.runtime import dropout
from fedtier.common.runtime.seeds import Stream
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.task.examples import Examples
from fedtier.common.task.sampling import batches_by_epochs
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training import trainer as training
from fedtier.common.training.batched import grouping, stepping
from fedtier.common.training.batched.rules import proximal_step
from fedtier.common.training.job import Job
from fedtier.common.training.reference import train_one
from fedtier.common.training.trainer import chunks
from tests.builders import blobs, network, tied_network

TASK = TaskSpec((4,), ("a", "b", "c"))


def train(jobs):
    return [trained.weights for trained in training.train(jobs)]


def jobs_for(model, **arguments):
    """Three jobs that differ in their number of steps and the size of their batches."""
    rng = np.random.default_rng(0)
    return [
        Job(model, model.initial, Examples(*blobs(n, n).tensors), batches_by_epochs(n, 8, 2, rng), 0.1, **arguments)
        for n in (5, 30, 13)
    ]


def perceptron():
    with Stream(0):
        return mlp((4,), 3, (6, 5))


def plain_loop(module, job, trained=""):
    module = copy.deepcopy(module).train()
    parameters = [p for name, p in module.named_parameters() if name.startswith(trained)]
    received = [p.detach().clone() for p in parameters]
    optimiser = torch.optim.SGD(parameters, lr=job.lr, momentum=job.momentum, weight_decay=job.decay)
    for batch in job.batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(job.rows.x[batch]), job.rows.y[batch]).backward()
        optimiser.step()
        with torch.no_grad():
            for p, g in zip(parameters, received, strict=True):
                p.copy_(g + nn.functional.softshrink(p - g, job.lr * job.l1))
    return module.state_dict()


def test_the_proximal_step_shrinks_a_change_by_the_threshold_and_no_further_than_zero():
    assert proximal_step(torch.tensor([2.0, 0.25, -0.5, -3.0, 0.0]), 0.5).tolist() == [1.5, 0, 0, -2.5, 0]


@pytest.mark.parametrize("together", [True, False], ids=["together", "one at a time"])
@pytest.mark.parametrize(
    ("make", "trained", "arguments"),
    [
        pytest.param(network, "", {}, id="plain"),
        pytest.param(network, "", {"momentum": 0.9}, id="momentum"),
        pytest.param(network, "", {"l1": 0.05, "momentum": 0.5}, id="l1"),
        pytest.param(network, "", {"decay": 0.3}, id="decay"),
        pytest.param(perceptron, "", {"decay": 0.3, "l1": 0.02}, id="by hand"),
        pytest.param(perceptron, "", {"decay": 0.3, "momentum": 0.9}, id="by hand with momentum"),
        pytest.param(network, "2.", {}, id="frozen subset"),
        pytest.param(tied_network, "", {"l1": 0.01}, id="tied"),
        pytest.param(lambda: network(nn.BatchNorm1d(6)), "", {"l1": 0.05}, id="batchnorm"),
    ],
)
def test_training_equals_a_plain_torch_loop(make, trained, arguments, together):
    model = Model(make(), TASK, [trained + "*"])
    jobs = jobs_for(model, **arguments)
    ends = train(jobs) if together else [train([job])[0] for job in jobs]
    for job, end in zip(jobs, ends, strict=True):
        torch.testing.assert_close(model.state_dict(end), plain_loop(make(), job, trained))


def test_jobs_of_a_plain_model_step_together():
    assert chunks(jobs_for(Model(network(), TASK))) == [[1, 2, 0]]


def test_each_job_keeps_its_own_lambda():
    model = Model(network(), TASK)
    jobs = [dataclasses.replace(job, l1=l1) for job, l1 in zip(jobs_for(model), (0.0, 0.02, 0.2), strict=True)]
    for job, end in zip(jobs, train(jobs), strict=True):
        torch.testing.assert_close(model.state_dict(end), plain_loop(network(), job))


def test_l1_leaves_exact_zeros_and_more_of_them_as_it_grows():
    model = Model(network(), TASK)
    ends = [train(jobs_for(model, l1=l1))[1] for l1 in (0.0, 0.1, 100.0)]
    none, some, every = (int((end.parameters == model.initial.parameters).sum()) for end in ends)
    assert 0 == none < some < every == model.layout.size


@pytest.mark.parametrize("middle", [(), (nn.BatchNorm1d(6),)])
def test_training_leaves_the_weights_that_it_started_from(middle):
    model = Model(network(*middle), TASK)
    before = model.state_dict(model.initial)
    train(jobs_for(model, l1=0.01))
    torch.testing.assert_close(model.state_dict(model.initial), before, rtol=0, atol=0)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("middle", "own_masks"),
    [
        pytest.param([nn.Dropout()], True, id="dropout"),
        pytest.param([Noise()], False, id="noise"),
        pytest.param([nn.Dropout(), Noise()], True, id="both"),
        pytest.param([Checkpointed(nn.Dropout(), nn.Tanh())], False, id="gradient checkpointing"),
    ],
)
def test_draws_follow_the_seed_of_their_job_alone(middle, own_masks):
    model = Model(network(*middle), TASK)
    jobs = jobs_for(model, seed=7)
    callers = torch.get_rng_state()
    with one_thread_per_operation():  # side by side
        among_others = train(jobs)[2]
    assert torch.equal(torch.get_rng_state(), callers)
    assert torch.equal(train(jobs[2:])[0].parameters, among_others.parameters)
    assert not torch.equal(train([dataclasses.replace(jobs[2], seed=8)])[0].parameters, among_others.parameters)

    dropout.speed_up(module := network(*copy.deepcopy(middle)))
    torch.manual_seed(7)
    with dropout.seeded(7) if own_masks else nullcontext():
        torch.testing.assert_close(model.state_dict(among_others), plain_loop(module, jobs[2]))


class CheckpointedWhenLarge(nn.Sequential):
    """The trial step has too few rows to show it."""

    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant) if len(x) > 4 else super().forward(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_is_run_again_for_some_batches_only_drops_the_same_entries_both_times(reentrant):
    (middle := CheckpointedWhenLarge(nn.Dropout(), nn.Tanh())).reentrant = reentrant
    job = jobs_for(model := Model(network(middle), TASK), seed=7)[1]
    found, module = train_one(job).weights, network(middle)
    torch.manual_seed(7)
    torch.testing.assert_close(model.state_dict(found), plain_loop(module, job))


class SometimesCentred(nn.Module):
    def forward(self, x):
        if self.training and torch.rand(()) < 0.3:
            return x - x.view(len(x), -1).mean(1)[:, None, None, None]
        return x


@pytest.mark.parametrize(("layer", "channels_last"), [(SometimesCentred(), False), (nn.Dropout(), True)])
def test_channels_stay_first_for_a_module_that_may_take_a_branch_at_random(layer, channels_last):
    module = nn.Sequential(nn.Conv2d(2, 3, 3), layer, nn.Flatten(), nn.Linear(12, 3))
    model = Model(module, TaskSpec((2, 4, 4), TASK.classes))
    rows, batches = Examples(torch.ones(4, 2, 4, 4), torch.arange(4) % 3), [np.arange(4)] * 20
    assert train_one(Job(model, model.initial, rows, batches, 0.1)).weights.parameters.isfinite().all()
    with model.replica(model.initial, training=True) as replica:
        assert replica.module[0].weight.is_contiguous() != channels_last


def test_a_job_that_draws_only_in_dropout_layers_takes_one_turn_at_the_shared_generators(monkeypatch):
    job, turns, enter = jobs_for(Model(network(nn.Dropout()), TASK))[1], [], Stream.__enter__
    monkeypatch.setattr(Stream, "__enter__", lambda self: turns.append(self) or enter(self))
    train_one(job)
    assert job.steps == 8 and len(turns) == 1


def convolutional(side, padding):
    return nn.Sequential(
        nn.Conv2d(2, 3, side, padding=padding), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(3)
    )


@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((1, 28, 28), lambda: cnn((1, 28, 28), 3, (8,))),
        ((3, 9, 14), lambda: cnn((3, 9, 14), 3, ())),
        ((2, 7, 8), lambda: convolutional(3, 1)),
        ((2, 7, 8), lambda: convolutional(4, 0)),
    ],
)
def test_convolutions_by_hand_train_as_in_a_plain_torch_loop(shape, make):
    with Stream(0):
        module, x = make(), torch.rand(20, *shape)
        module(x)
    x[..., :5, :] = 0  # a blank margin, where pooling ties
    model, rng = Model(copy.deepcopy(module), TaskSpec(shape, TASK.classes)), np.random.default_rng(0)
    jobs = [
        Job(model, model.initial, Examples(x[:n], torch.arange(n) % 3), batches_by_epochs(n, 8, 2, rng), 0.1)
        for n in (20, 7)
    ]
    assert model.manual_backprop and chunks(jobs) == [[0, 1]]
    for job, end in zip(jobs, train(jobs), strict=True):
        torch.testing.assert_close(model.state_dict(end), plain_loop(module, job))


def test_a_long_job_is_laid_out_in_parts(monkeypatch):
    monkeypatch.setattr(stepping, "STEPS_AHEAD", 3)
    jobs = jobs_for(model := Model(perceptron(), TASK))
    for job, end in zip(jobs, train(jobs), strict=True):
        torch.testing.assert_close(model.state_dict(end), plain_loop(perceptron(), job))


def test_jobs_go_one_at_a_time_where_that_is_faster_or_the_only_way():
    wide = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 4), nn.Flatten())
    for module in (wide, network(nn.BatchNorm1d(6)), network(nn.Dropout()), mlp((4,), 3, (1200, 1200))):
        assert chunks(jobs_for(Model(module, TASK))) == [[1], [2], [0]]


def test_chunks_keep_to_the_memory_budget(monkeypatch):
    model = Model(perceptron(), TASK)
    assert len(chunks(jobs := jobs_for(model) * 20)) == 1
    monkeypatch.setattr(grouping, "memory_budget", lambda device: 20_000)
    assert 1 < max(map(len, chunks(jobs))) <= 20_000 / (4 * (model.layout.size + 8 * (4 + 6 + 5)))


@pytest.mark.parametrize("make", [network, perceptron], ids=["mapped", "by hand"])
def test_the_batched_trainer_gives_the_weights_and_the_loss_of_the_reference(make):
    model, importance = Model(make(), TASK), torch.linspace(0.5, 2, 30)
    extras = {"momentum": 0.5, "decay": 0.1, "l1": 0.02, "lr_factor": 0.5, "offsets": torch.tensor([1.0, 0, -1])}
    jobs = [dataclasses.replace(job, importance=importance[: len(job.rows)]) for job in jobs_for(model, **extras)]
    assert len(chunks(jobs)) == 1
    for batched, reference in zip(training.train(jobs), map(train_one, jobs), strict=True):
        torch.testing.assert_close(batched.weights.parameters, reference.weights.parameters)
        assert batched.metrics == pytest.approx(reference.metrics, rel=1e-5)


@pytest.mark.parametrize("make", [network, perceptron])
def test_adamw_with_a_proximal_term_trains_as_in_a_plain_torch_loop(make):
    model = Model(make(), TASK)
    for job in jobs_for(model, optimizer="adamw", decay=0.1, proximal=2.0):
        module, losses = make(), []
        optimiser, start = torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.1), job.start.parameters
        for batch in job.batches:
            optimiser.zero_grad()
            losses.append(nn.functional.cross_entropy(module(job.rows.x[batch]), job.rows.y[batch]))
            (losses[-1] + (nn.utils.parameters_to_vector(module.parameters()) - start).square().sum()).backward()
            optimiser.step()
        (trained,) = training.train([job])
        torch.testing.assert_close(model.state_dict(trained.weights), module.state_dict(), rtol=1e-3, atol=1e-4)
        assert trained.metrics["train_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


def test_bfloat16_trains_as_a_plain_loop_under_autocast():
    model = Model(perceptron(), TASK)
    jobs = jobs_for(model, bfloat16=True)
    for job, end, exact in zip(jobs, train(jobs), train(jobs_for(model)), strict=True):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            expected = plain_loop(perceptron(), job)
        torch.testing.assert_close(model.state_dict(end), expected, atol=1e-4, rtol=1e-3)
        assert end.parameters.dtype == torch.float32
        assert not torch.allclose(end.parameters, exact.parameters, atol=1e-5)


def test_the_baselines_adam_steps_as_pytorchs_does():
    module = perceptron()
    job = jobs_for(model := Model(perceptron(), TASK), optimizer="adam", decay=0.1)[1]
    optimiser = torch.optim.Adam(module.parameters(), 0.1, weight_decay=0.1, fused=True)
    for batch in job.batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(job.rows.x[batch]), job.rows.y[batch]).backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(train_one(job).weights), module.state_dict(), rtol=1e-3, atol=1e-4)

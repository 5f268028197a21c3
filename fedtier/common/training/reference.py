"""The reference trainer: an ordinary `torch.optim` loop, which serves every model, task and dataset."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fedtier.common.aggregation.verdicts import TRAIN_LOSS
from fedtier.common.model.layout import split
from fedtier.common.model.metrics import reading_may_draw
from fedtier.common.model.networks.network import Gradient
from fedtier.common.model.replica import Replica
from fedtier.common.model.trial_step import needs_closure
from fedtier.common.runtime import dropout
from fedtier.common.runtime.hardware import moved_to
from fedtier.common.runtime.seeds import Stream, global_states
from fedtier.common.task.task import overrides
from fedtier.common.training.batched.rules import shrink_towards
from fedtier.common.training.job import Job, Trained
from fedtier.common.training.optimizers import LightOptimizer
from fedtier.common.training.step_bound import allowed_share, is_bounded
from fedtier.common.training.whitening import Whitening

if TYPE_CHECKING:
    from fedtier.common.model.model import Model

MOST_LOSSES = 4096  # that are kept apart


def train_one(job: Job) -> Trained:
    """Gradient checkpointing rewinds PyTorch's generator to draw a mask again, so there dropout must keep to it."""
    model = cast("Model", job.model)
    if not model.traits.random_later:
        with suppress(dropout.RecomputedError), dropout.seeded(job.seed):  # the trial step may have missed it
            return _train(job, model, draws_later=False)
    return _train(job, model, draws_later=True)


def _train(job: Job, model: "Model", *, draws_later: bool) -> Trained:
    with model.replica(job.start, training=True) as replica, torch.enable_grad():
        loop = Loop(job, model, replica)
        batches = loop.inputs()
        for step in range(job.steps):
            with loop.drawing if loop.reads_rows else nullcontext():  # threads take turns only at what draws
                inputs = next(batches)
            if loop.needs_closure:
                with loop.drawing if model.traits.random else nullcontext():
                    loop.step_by_closure(step, inputs)
                continue
            loss = loop.seeded_loss(inputs, first=not step)
            with loop.drawing if draws_later else nullcontext():
                loss.backward()  # type: ignore[no-untyped-call]
                loop.step(step, loss.detach())
        return loop.result()


class Inputs(NamedTuple):
    batch: Any
    row_weights: Tensor


@dataclass
class Loop:
    """The parts of one job's loop."""

    job: Job
    model: "Model"
    replica: Replica

    def __post_init__(self) -> None:
        job, model = self.job, self.model
        self.reads_rows = reading_may_draw(model, job.rows)
        self.drawing: AbstractContextManager[object] = (
            Stream(job.seed) if model.traits.random or self.reads_rows else nullcontext()
        )
        self._loss_draws = model.traits.random
        self._received = split(model.layout.parameters, job.start.parameters)
        offsets = moved_to(job.offsets, model.device)
        self._task = replace(model.supervised, offsets=offsets) if model.supervised else model.task
        self._optimizer = model.task.optimizer(self.replica.parameters) or LightOptimizer(self.replica.parameters, job)
        self.needs_closure = needs_closure(self._optimizer)
        self._rates = [float(group["lr"]) * job.lr_factor for group in self._optimizer.param_groups]
        self._losses: list[Tensor] = []  # sums over steps

    def inputs(self) -> Iterator[Inputs]:
        model = self.model
        for part in self.job.in_parts():
            rows, row_weights = model.spec.at_hand(part.rows), part.row_weights
            for batch in part.batches:
                numbers = batch.repeat(2) if len(batch) == 1 else batch  # BatchNorm refuses a single row
                yield Inputs(model.batch(rows, numbers), moved_to(row_weights[numbers], model.device))

    def seeded_loss(self, inputs: Inputs, first: bool) -> Tensor:
        """The first step shows whether anything draws beside the dropout layers, which have their own generator."""
        if not self._loss_draws:
            return self.loss(inputs)
        with self.drawing:
            if not first:
                return self.loss(inputs)
            before, loss = global_states(), self.loss(inputs)
            self._loss_draws = global_states() != before or not dropout.has_drawn()
            return loss

    def loss(self, inputs: Inputs) -> Tensor:
        model, rows = self.model, len(inputs.row_weights)
        halved = (
            torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False)
            if self.job.bfloat16
            else nullcontext()
        )
        with halved:
            losses = model.row_losses(self.replica.module, inputs.batch, rows, self._task)
        return losses @ inputs.row_weights / rows

    @torch.no_grad()
    def step(self, step: int, loss: Tensor) -> None:
        """Once the parameters have their gradients."""
        self._set_rates(step)
        self._complete_gradients(loss)
        self._optimizer.step()
        self._end_step(loss)

    @torch.no_grad()
    def step_by_closure(self, step: int, inputs: Inputs) -> None:
        """For an optimiser that evaluates the batch itself, as often as it likes."""
        job, parameters, losses = self.job, self.replica.parameters, []

        @torch.no_grad()
        def closure() -> Any:
            self.replica.module.zero_grad()
            with torch.enable_grad():  # on a copy of the batch, which the task may change
                loss = self.loss(inputs._replace(batch=moved_to(inputs.batch, job.model.device, copy=True)))
                loss.backward()  # type: ignore[no-untyped-call]
            self._complete_gradients(loss.detach())
            losses.append(loss.detach())
            distances = ((now - start).square().sum() for now, start in zip(parameters, self._received, strict=True))
            return loss + job.proximal / 2 * sum(distances)  # a line search needs the value that has these gradients

        self._set_rates(step)
        self._optimizer.step(closure)
        self._end_step(losses[0])

    def _set_rates(self, step: int) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * self.job.step_factor(step) if self.job.step_factor else rate

    def _complete_gradients(self, loss: Tensor) -> None:
        """All that changes them between the backward pass and the optimiser."""
        job, parameters = self.job, self.replica.parameters
        for parameter, start in zip(parameters, self._received, strict=True):
            if parameter.grad is not None and parameter.grad.is_sparse and not overrides(job.model.task, "optimizer"):
                parameter.grad = parameter.grad.to_dense()  # as the built-in optimisers need it
            if job.proximal and parameter.grad is not None:
                parameter.grad.add_(parameter - start, alpha=job.proximal)
        found = [parameter.grad for parameter in parameters if parameter.grad is not None] if is_bounded(job) else []
        plain = [gradient.clone() for gradient in found]
        _whiten(job.whitening, parameters)
        if found:
            slope = torch.stack([(before * after).sum() for before, after in zip(plain, found, strict=True)]).sum()
            share = allowed_share(job, loss, self._optimizer.param_groups[0]["lr"] * slope)
            for gradient in found:
                gradient.mul_(share)

    def _end_step(self, loss: Tensor) -> None:
        job, parameters = self.job, self.replica.parameters
        for parameter in parameters:
            parameter.grad = None
        if job.l1:
            for parameter, start in zip(parameters, self._received, strict=True):
                shrink_towards(parameter, start, self._rates[0] * job.l1)
        self._losses.append(loss)
        if len(self._losses) > MOST_LOSSES:
            self._losses = [torch.stack(self._losses).sum()]

    def result(self) -> Trained:
        weights = self.replica.weights()
        self.model.check_constants(self.replica)
        return Trained(weights, {TRAIN_LOSS: (torch.stack(self._losses).sum() / self.job.steps).item()})


def _whiten(whitening: Whitening, parameters: list[nn.Parameter]) -> None:
    """The gradients that one job's trained parameters hold, in place."""
    for layer in whitening:
        weight, bias = parameters[layer.weight].grad, None if layer.bias is None else parameters[layer.bias].grad
        if weight is not None:
            found = layer.applied(
                Gradient(weight[None].float()), None if bias is None else Gradient(bias[None].float())
            )
            for gradient, whitened in zip((weight, bias), found, strict=True):
                if gradient is not None and whitened:
                    gradient.copy_(whitened.left[0])

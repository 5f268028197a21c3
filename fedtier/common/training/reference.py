"""The reference trainer: an ordinary `torch.optim` loop, which serves every model, task and dataset."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fedtier.common.aggregation.verdicts import TRAIN_LOSS
from fedtier.common.model.layout import split
from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import LazyRows
from fedtier.common.task.task import overrides
from fedtier.common.training.job import Job, Trained, shrink_towards


def optimizer_for(job: Job, parameters: list[nn.Parameter]) -> Optimizer:
    if own := job.model.task.optimizer(parameters):
        return own
    if job.optimizer == "sgd":
        return SGD(parameters, job.lr, job.momentum, weight_decay=job.decay, fused=True)
    kind: Callable[..., Optimizer] = AdamW if job.optimizer == "adamw" else Adam
    return kind(parameters, job.lr, weight_decay=job.decay, fused=True)


def train_one(job: Job) -> Trained:
    model, supervised = job.model, job.model.supervised
    task = (
        model.task
        if job.offsets is None or not supervised
        else replace(supervised, offsets=job.offsets.to(model.device))
    )
    random = model.traits.random or isinstance(job.rows, LazyRows) or (not supervised and overrides(task, "collate"))
    stream = Stream(job.seed) if random else nullcontext()
    later = stream if model.traits.random_later else nullcontext()  # other threads can go on while this one is outside
    received = split(model.layout.parameters, job.start.parameters.to(model.device))
    row_weights, losses = job.row_weights, []

    with model.replica(job.start, training=True) as replica, torch.enable_grad():
        parameters = replica.parameters
        optimizer = optimizer_for(job, parameters)
        rates = [float(group["lr"]) * job.lr_factor for group in optimizer.param_groups]
        for step, rows in enumerate(job.batches):
            rows = rows.repeat(2) if len(rows) == 1 else rows  # BatchNorm refuses a single row
            with stream:
                row_losses = model.row_losses(replica.module, model.batch(job.rows, rows), len(rows), task)
            loss = row_losses @ row_weights[rows].to(model.device) / len(rows)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * job.step_factor(step) if job.step_factor else rate
            with later:
                loss.backward()  # type: ignore[no-untyped-call]
                _complete_gradients(job, parameters, received)
                optimizer.step()
            for parameter in parameters:
                parameter.grad = None
            if job.l1 and not job.l1_once:
                _shrink(parameters, received, rates[0] * job.l1)
            losses.append(loss.detach())
        if job.l1 and job.l1_once:
            _shrink(parameters, received, len(job.batches) * rates[0] * job.l1)
        model.check_constants(replica)
        return Trained(replica.weights(), {TRAIN_LOSS: float(torch.stack(losses).mean())})


@torch.no_grad()
def _complete_gradients(job: Job, parameters: list[nn.Parameter], received: list[Tensor]) -> None:
    """Make them dense, as the built-in optimisers need, and add FedProx's pull."""
    for parameter, start in zip(parameters, received, strict=True):
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse and not overrides(job.model.task, "optimizer"):
            parameter.grad = gradient = gradient.to_dense()
        if job.proximal:
            gradient.add_(parameter - start, alpha=job.proximal)


@torch.no_grad()
def _shrink(parameters: list[nn.Parameter], received: list[Tensor], threshold: float) -> None:
    for parameter, start in zip(parameters, received, strict=True):
        shrink_towards(parameter, start, threshold)

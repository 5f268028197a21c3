"""SGD with a proximal L1 step, for many jobs of a supervised model at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedtier.common.aggregation.verdicts import TRAIN_LOSS
from fedtier.common.compression.update import Weights
from fedtier.common.model.layout import split
from fedtier.common.runtime.hardware import resident
from fedtier.common.task.examples import Examples, Windows, joined
from fedtier.common.task.supervised import Supervised
from fedtier.common.training.batched.gradients import Batch, gradients
from fedtier.common.training.batched.manual_backprop import Gradient
from fedtier.common.training.job import Job, Trained, shrink_towards
from fedtier.common.training.step_bound import allowed_share, is_bounded
from fedtier.common.training.whitening import stacked, whiten

LANES = 8  # a product with 31 rows takes twice as long as one with 32
STEPS_AHEAD = 256  # for which the batches are laid out at once
# The same where each step expands codes. While its outputs are kept, the heap cannot reuse its inputs' room.
STEPS_AHEAD_WITH_CODES = 16
WINDOW_VALUES = 1 << 22  # of the windows that are made at once


def batchable(job: Job) -> bool:
    """Whether this trainer knows the job's rule. Whether the model can be batched is for `together` to say."""
    plain_sgd = job.optimizer == "sgd" and not job.proximal and not job.bfloat16 and job.step_factor is None
    return plain_sgd and job.model.supervised is not None and isinstance(job.rows, Examples | Windows)


def train_together(jobs: Sequence[Job]) -> list[Trained]:
    """The jobs have one model and one rule, and the longest comes first."""
    first, model, task = jobs[0], jobs[0].model, cast(Supervised, jobs[0].model.task)
    # Every tensor below has one row per job. Jobs that are done drop off the end.
    received = torch.stack([job.start.parameters for job in jobs]).to(model.device)
    states = [_Moving(part, first) for part in split(model.layout.parameters, received)]
    whitening, bounded = stacked([job.whitening for job in jobs]), is_bounded(first)
    active, losses = len(jobs), received.new_zeros(len(jobs))
    for batches in _batches(jobs):
        seen = []
        for batch in batches:
            if len(batch.y) < active:
                active = len(batch.y)
                for state in states:
                    state.keep(active)
            outputs, found = gradients(model, task, [state.weights for state in states], batch)
            plain = found.copy()
            whiten(whitening, found)
            if bounded:
                slope = torch.stack(list(map(Gradient.dot, plain, found))).sum(0)
                loss = (task.losses(outputs, batch.y) * batch.shares).sum(1)
                share = allowed_share(loss, first.lr * first.lr_factor * slope)
                found = [gradient.times(share) for gradient in found]
            for state, gradient in zip(states, found, strict=True):
                state.step(gradient)
            seen.append((outputs, batch.y, batch.shares))
        _add_losses(losses, task, seen)

    trained = torch.cat([state.all.reshape(len(jobs), -1) for state in states], 1)
    for job, weights, start in zip(jobs, trained, received, strict=True):
        if job.l1 and job.l1_once:
            shrink_towards(weights, start, len(job.batches) * job.lr * job.lr_factor * job.l1)
    return [
        Trained(Weights(parameters, job.start.buffers), {TRAIN_LOSS: loss / len(job.batches)})
        for job, parameters, loss in zip(jobs, trained, losses.cpu().tolist(), strict=True)
    ]


def _add_losses(totals: Tensor, task: Supervised, seen: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
    """From each step's outputs, labels and shares. Steps of one shape go together, which costs far less."""
    for _, steps in itertools.groupby(seen, lambda step: step[1].shape):
        outputs, y, shares = (torch.cat(parts, -1) for parts in zip(*steps, strict=True))
        totals[: len(y)] += (task.losses(outputs, y) * shares).sum(1)


class _Moving:
    """One parameter of several jobs, and the training rule."""

    def __init__(self, received: Tensor, job: Job) -> None:
        self.all = self.weights = self._received = received  # `weights` are those of the jobs that still run
        self._job, self._begun = job, False
        self._velocity: Tensor | None = None

    def keep(self, jobs: int) -> None:
        self.weights, self._received = self.weights[:jobs], self._received[:jobs]
        self._velocity = None if self._velocity is None else self._velocity[:jobs]

    def step(self, gradient: Gradient) -> None:
        job, lr = self._job, self._job.lr * self._job.lr_factor
        if not self._begun:
            self._begun, self.all = True, gradient.arranged(self._received)
            self.weights, self._velocity = self.all, torch.zeros_like(self.all) if job.momentum else None
            self._received = self.all.clone() if job.l1 and not job.l1_once else self._received
        if self._velocity is not None:
            gradient.add_to(self._velocity, kept=job.momentum)
            if job.decay:
                self._velocity.add_(self.weights, alpha=job.decay)
            self.weights.sub_(self._velocity, alpha=lr)
        else:
            gradient.add_to(self.weights, -lr, kept=1 - lr * job.decay)
        if job.l1 and not job.l1_once:
            shrink_towards(self.weights, self._received, lr * job.l1)


def _batches(jobs: Sequence[Job]) -> Iterator[Iterator[Batch]]:
    """One for each step, of the jobs that still run, several steps at a time."""
    model, rows = jobs[0].model, cast(Examples | Windows, joined([job.rows for job in jobs]))
    importance, offsets = torch.cat([job.row_weights for job in jobs]), None
    if any(job.offsets is not None for job in jobs):
        none = torch.zeros(model.spec.outputs)
        offsets = torch.stack([none if job.offsets is None else job.offsets for job in jobs])[..., None].to(
            model.device
        )
    if isinstance(rows, Windows):
        stored, each = None, math.prod(model.spec.shape) * sum(len(job.batches[0]) for job in jobs)
        ahead = min(STEPS_AHEAD, max(1, WINDOW_VALUES // each))
    else:
        stored = resident(model.spec.at_hand(rows).x, model.device)
        ahead = STEPS_AHEAD_WITH_CODES if stored.shape[1:] != model.spec.shape else STEPS_AHEAD

    def steps(start: int) -> Iterator[Batch]:
        numbers, shares, widths, counts = _laid_out(jobs, slice(start, start + ahead))
        y, shares = rows.y[numbers].to(model.device), (shares * importance[numbers]).to(model.device)
        if (x := stored) is None:
            x = rows.take(numbers.flatten().numpy()).x.to(model.device)
            numbers = torch.arange(len(x)).view_as(numbers)
        lines = (torch.split(tensor, counts) for tensor in (numbers.to(x.device), y, shares))
        for width, *parts in zip(widths, *lines, strict=True):
            index, labels, weights = parts if width == y.shape[1] else (part[:, :width] for part in parts)
            inputs = model.inputs(x.index_select(0, index.flatten())).view(*index.shape, *model.spec.shape)
            yield Batch(inputs, labels, weights, None if offsets is None else offsets[: len(index)])

    return map(steps, range(0, len(jobs[0].batches), ahead))


def _laid_out(jobs: Sequence[Job], steps: slice) -> tuple[Tensor, Tensor, list[int], list[int]]:
    """A line for each batch, step by step: its numbers in the joined rows, and each row's share of its job's loss.

    Then, for each step, the width and the number of its lines.
    """
    batches = [job.batches[steps] for job in jobs]
    sizes = np.zeros((len(jobs), len(batches[0])), np.int64)
    for line, own in zip(sizes, batches, strict=True):
        line[: len(own)] = list(map(len, own))
    firsts = np.cumsum([0] + [len(job.rows) for job in jobs[:-1]])
    order = np.concatenate(list(itertools.chain(*batches))) + firsts.repeat(sizes.sum(1))
    begins, running = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape), sizes.T > 0
    # Short batches are padded with rows of no weight. BatchNorm refuses a single row, so that is doubled.
    widths = sizes.max(0).clip(2)
    if jobs[0].model.manual_backprop:
        widths += -widths % LANES
    begin, size, columns = begins.T[running][:, None], sizes.T[running][:, None], np.arange(widths.max())
    shares = ((columns < size) / size).astype(np.float32)
    return (
        torch.from_numpy(order[begin + columns % size]),
        torch.from_numpy(shares),
        widths.tolist(),
        running.sum(1).tolist(),
    )

"""SGD with a proximal L1 step, for many jobs at once. Devices train with it and edges fine-tune with it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtier.common.compression.update import Weights
from fedtier.common.model.layout import join, named, split
from fedtier.common.model.model import Model
from fedtier.common.runtime.seeds import Stream
from fedtier.common.runtime.threads import FEW_PARAMETERS, dealt, each, one_thread_per_operation
from fedtier.common.task.examples import Examples, Indices, joined
from fedtier.common.training.batched.gradients import Batch, gradients
from fedtier.common.training.batched.grouping import together
from fedtier.common.training.batched.manual_backprop import Gradient

LANES = 8  # a product with 31 rows takes twice as long as one with 32
STEPS_AHEAD = 256  # for which the batches are laid out at once


@dataclass(frozen=True)
class Job:
    model: Model
    start: Weights
    rows: Examples
    batches: Sequence[Indices]
    lr: float
    momentum: float = 0.0
    l1: float = 0.0
    seed: int = 0  # for dropout
    decay: float = 0.0
    offsets: Tensor | None = None  # (outputs,): added to the outputs in the loss
    importance: Tensor | None = None  # of each row. None: as the task weighs the classes among these rows
    l1_once: bool = False  # one proximal step at the end stands for all


def proximal_step(delta: Tensor, threshold: float) -> Tensor:
    """Soft-threshold `weights − received`, in place. What is within `threshold` of zero becomes exactly zero."""
    torch.ops.aten.softshrink.out(delta, threshold, out=delta)
    return delta


def train(jobs: Sequence[Job]) -> list[Weights]:
    """The weights that each job ends with."""
    groups = chunks(jobs)
    small = all(job.model.manual_backprop and job.model.layout.size < FEW_PARAMETERS for job in jobs)
    with one_thread_per_operation() if small else nullcontext():
        results = each(lambda group: _train_together([jobs[i] for i in group]), groups)
    by_job = dict(zip(itertools.chain(*groups), itertools.chain(*results), strict=True))
    return [by_job[i] for i in range(len(jobs))]


def chunks(jobs: Sequence[Job]) -> list[Sequence[int]]:
    """The numbers of jobs that step together, the longest job first in each chunk."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for i, job in sorted(enumerate(jobs), key=lambda pair: -len(pair[1].batches)):
        alike.setdefault((job.model, job.lr, job.momentum, job.decay, 0 if job.l1_once else job.l1), []).append(i)
    groups: list[Sequence[int]] = []
    for members in alike.values():
        rows = max(len(jobs[i].batches[0]) for i in members)
        size = together(jobs[members[0]].model, rows) if len(members) > 1 else 1
        groups += dealt(members, size)
    return groups


def _train_together(jobs: Sequence[Job]) -> list[Weights]:
    first, model, layout = jobs[0], jobs[0].model, jobs[0].model.layout
    # Every tensor below has one row per job. Jobs that are done drop off the end.
    received = torch.stack([job.start.parameters for job in jobs]).to(model.device)
    states = [_Moving(part, first) for part in split(layout.parameters, received)]
    buffers = named(layout.buffers, split(layout.buffers, first.start.buffers.to(model.device, copy=True)))
    drawing, active = Stream(first.seed) if model.random else nullcontext(), len(jobs)
    for batch in _batches(jobs):
        if len(batch.y) < active:
            active = len(batch.y)
            for state in states:
                state.keep(active)
        found = gradients(model, [state.weights for state in states], buffers, batch, drawing)
        for state, gradient in zip(states, found, strict=True):
            state.step(gradient)

    trained = torch.cat([state.all.reshape(len(jobs), -1) for state in states], 1)
    for job, weights, start in zip(jobs, trained, received, strict=True):
        if job.l1 and job.l1_once:
            _shrink(weights, start, len(job.batches) * job.lr * job.l1)
    ended = join(layout.buffers, buffers, torch.float64)
    return [Weights(parameters, ended) for parameters in trained.cpu()]


def _shrink(weights: Tensor, received: Tensor, threshold: float) -> None:
    proximal_step(weights.sub_(received), threshold).add_(received)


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
        job = self._job
        if not self._begun:
            self._begun, self.all = True, gradient.arranged(self._received)
            self.weights, self._velocity = self.all, torch.zeros_like(self.all) if job.momentum else None
            self._received = self.all.clone() if job.l1 and not job.l1_once else self._received
        if self._velocity is not None:
            gradient.add_to(self._velocity, kept=job.momentum)
            if job.decay:
                self._velocity.add_(self.weights, alpha=job.decay)
            self.weights.sub_(self._velocity, alpha=job.lr)
        else:
            gradient.add_to(self.weights, -job.lr, kept=1 - job.lr * job.decay)
        if job.l1 and not job.l1_once:
            _shrink(self.weights, self._received, job.lr * job.l1)


def _batches(jobs: Sequence[Job]) -> Iterator[Batch]:
    """One for each step, of the jobs that still run."""
    model, rows = jobs[0].model, joined([job.rows for job in jobs])
    placed = functools.partial(Tensor.to, device=model.device)
    importance = torch.cat([model.spec.row_weights(j.rows.y) if j.importance is None else j.importance for j in jobs])
    offsets = None
    if any(job.offsets is not None for job in jobs):
        none = torch.zeros(model.spec.outputs)
        offsets = placed(torch.stack([none if job.offsets is None else job.offsets for job in jobs]).unsqueeze(2))
    for start in range(0, len(jobs[0].batches), STEPS_AHEAD):
        numbers, shares, widths, counts = _laid_out(jobs, slice(start, start + STEPS_AHEAD))
        y, shares = placed(rows.y[numbers]), placed(shares * importance[numbers])
        for width, *parts in zip(
            widths, *(torch.split(tensor, counts) for tensor in (numbers, y, shares)), strict=True
        ):
            index, labels, weights = parts if width == y.shape[1] else (part[:, :width] for part in parts)
            inputs = model.inputs(rows.x.index_select(0, index.flatten())).view(*index.shape, *model.spec.shape)
            yield Batch(inputs, labels, weights, None if offsets is None else offsets[: len(index)])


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

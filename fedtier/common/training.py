"""SGD with a proximal L1 step, for many jobs at once. Devices train with it and edges fine-tune with it."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtier.common.examples import Examples, Rows, joined
from fedtier.common.gradients import Gradient, Targets, gradients
from fedtier.common.layout import join, named, split
from fedtier.common.model import Model
from fedtier.common.seeds import torch_seeded
from fedtier.common.threads import each, one_thread_per_operation
from fedtier.common.update import Weights

CHUNK_PARAMETERS = 1 << 20  # jobs that step together should fit the processor's cache
CHUNK_JOBS = 64


@dataclass(frozen=True)
class Job:
    model: Model
    start: Weights
    rows: Examples
    batches: Sequence[Rows]
    lr: float
    momentum: float = 0.0
    l1: float = 0.0
    seed: int = 0  # for dropout
    decay: float = 0.0
    offsets: Tensor | None = None  # (outputs,): added to the outputs in the loss
    importance: Tensor | None = None  # of each row. None: as the task weighs the classes among these rows


def proximal_step(delta: Tensor, threshold: float) -> Tensor:
    """Soft-threshold `weights − received`, in place. What is within `threshold` of zero becomes exactly zero."""
    torch.ops.aten.softshrink.out(delta, threshold, out=delta)
    return delta


def train(jobs: Sequence[Job]) -> list[Weights]:
    """The weights that each job ends with."""
    groups = chunks(jobs)
    in_turn = any(job.model.random for job in jobs)
    small = all(job.model.perceptron and job.model.layout.size < CHUNK_PARAMETERS for job in jobs)
    with one_thread_per_operation() if small else nullcontext():
        results = each(lambda group: _train_together([jobs[i] for i in group]), groups, in_turn=in_turn)
    by_job = dict(zip(itertools.chain(*groups), itertools.chain(*results), strict=True))
    return [by_job[i] for i in range(len(jobs))]


def chunks(jobs: Sequence[Job]) -> list[list[int]]:
    """The numbers of jobs that can step together, the longest job first in each chunk."""
    alike: dict[tuple[Model, float, float, float, float], list[int]] = {}
    for i in sorted(range(len(jobs)), key=lambda i: -len(jobs[i].batches)):
        alike.setdefault((jobs[i].model, jobs[i].lr, jobs[i].momentum, jobs[i].l1, jobs[i].decay), []).append(i)
    groups = []
    for (model, *_), members in alike.items():
        size = min(CHUNK_JOBS, CHUNK_PARAMETERS // model.layout.size) if len(members) > 1 and model.mappable else 1
        groups += [part.tolist() for part in np.array_split(members, -(-len(members) // max(1, size)))]
    return groups


def _train_together(jobs: Sequence[Job]) -> list[Weights]:
    first, model, layout = jobs[0], jobs[0].model, jobs[0].model.layout
    # Every tensor below has one row per job. Jobs that are done drop off the end.
    starts = zip(*(split(layout.parameters, job.start.parameters) for job in jobs), strict=True)
    states = [_Moving(torch.stack(parts)) for parts in starts]
    buffers = named(layout.buffers, split(layout.buffers, first.start.buffers.clone()))
    rows = joined([job.rows for job in jobs])
    importance = torch.cat(
        [model.task.row_weights(job.rows.y) if job.importance is None else job.importance for job in jobs]
    )
    offsets = torch.stack([torch.zeros(model.task.outputs) if job.offsets is None else job.offsets for job in jobs])[
        :, None
    ]

    with torch_seeded(first.seed) if model.random else nullcontext():
        for batch, shares in _schedule(jobs):
            x = rows.x.index_select(0, batch.flatten()).view(*batch.shape, *model.task.shape)
            weights = [state.weights[: len(batch)] for state in states]
            found = gradients(
                model,
                weights,
                buffers,
                model.task.inputs(x),
                Targets(rows.y[batch], shares * importance[batch], offsets[: len(batch)]),
            )
            for state, gradient in zip(states, found, strict=True):
                state.step(gradient, first, len(batch))

    ended, trained = join(layout.buffers, buffers, torch.float64), torch.empty(len(jobs), layout.size)
    for view, state in zip(split(layout.parameters, trained), states, strict=True):
        view.copy_(state.weights)
    return [Weights(parameters, ended) for parameters in trained]


class _Moving:
    """One parameter of several jobs, and the training rule."""

    def __init__(self, weights: Tensor) -> None:
        self.weights, self._begun = weights, False

    def step(self, gradient: Gradient, job: Job, active: int) -> None:
        if not self._begun:
            self._begun, self.weights = True, gradient.arranged(self.weights)
            if job.l1:
                self._received, self._delta = self.weights.clone(), torch.zeros_like(self.weights)
            if job.momentum:
                self._velocity = torch.zeros_like(self.weights)
        weights = self.weights[:active]
        moved = self._delta[:active] if job.l1 else weights
        if job.momentum:
            velocity = gradient.add_to(self._velocity[:active].mul_(job.momentum))
            moved.sub_(velocity.add_(weights, alpha=job.decay) if job.decay else velocity, alpha=job.lr)
        else:
            gradient.add_to(moved.sub_(weights, alpha=job.lr * job.decay) if job.decay else moved, -job.lr)
        if job.l1:
            torch.add(self._received[:active], proximal_step(moved, job.lr * job.l1), out=weights)


def _schedule(jobs: Sequence[Job]) -> Iterator[tuple[Tensor, Tensor]]:
    """Per step, (active jobs, batch) row numbers into the joined rows, and each row's share of its job's loss."""
    sizes = np.zeros((len(jobs), len(jobs[0].batches)), np.int64)
    for i, job in enumerate(jobs):
        sizes[i, : len(job.batches)] = [len(batch) for batch in job.batches]
    offsets = np.cumsum([0] + [len(job.rows) for job in jobs[:-1]])
    order = np.concatenate([np.concatenate(job.batches) + offset for job, offset in zip(jobs, offsets, strict=True)])
    begins = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
    for begin, size, active in zip(begins.T, sizes.T, np.count_nonzero(sizes, axis=0), strict=True):
        begin, size = begin[:active, None], size[:active, None]
        # Short batches are padded with rows of no weight. BatchNorm refuses a single row, so that is doubled.
        columns = np.arange(max(2, size.max()))
        yield (
            torch.from_numpy(order[begin + columns % size]),
            torch.from_numpy(((columns < size) / size).astype(np.float32)),
        )

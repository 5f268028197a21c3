"""Many jobs of one model at once, in either library. Every array here has a first dimension of one row per job."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from fedtier.common.aggregation.verdicts import TRAIN_LOSS
from fedtier.common.compression.update import Weights
from fedtier.common.model.layout import split
from fedtier.common.model.networks.network import Gradient
from fedtier.common.runtime.arrays import Array, concatenate, like, namespace, quietly, to_numpy, zeros
from fedtier.common.runtime.hardware import resident
from fedtier.common.runtime.kernels import kernels
from fedtier.common.task.anomaly import Anomaly
from fedtier.common.task.examples import Examples, Indices, Windows, joined
from fedtier.common.task.supervised import Supervised
from fedtier.common.training.batched.rules import Moving
from fedtier.common.training.job import Job, Trained
from fedtier.common.training.step_bound import allowed_share, is_bounded
from fedtier.common.training.whitening import stacked, whiten

LANES = 8  # a product with 31 rows takes twice as long as one with 32
STEPS_AHEAD = 256  # for which the batches are laid out at once
# The same where each step expands codes. While its outputs are kept, the heap cannot reuse its inputs' room.
STEPS_AHEAD_WITH_CODES = 16
WINDOW_VALUES = 1 << 22  # of the windows that are made at once
WINDOW_VALUES_OF_A_JOB = 1 << 19  # the same, so that a deployed device stays small


@dataclass(frozen=True, slots=True)
class Batch:
    inputs: Array  # (jobs, rows, *shape of one input)
    y: Array  # (jobs, rows)
    shares: Array  # (jobs, rows): of each row in its job's loss
    offsets: Array | None  # (jobs, outputs, 1): added to the outputs


def batchable(job: Job) -> bool:
    """Whether a job gains from this trainer in PyTorch. Whether its model can be batched is for `together` to say."""
    if job.bfloat16 or not isinstance(job.rows, Examples | Windows):
        return False
    if not job.model.supervised:  # the built-in model for anomalies goes alone, but is quicker without autograd
        return job.model.manual_backprop is not None
    return job.optimizer == "sgd" and not job.proximal and job.step_factor is None


@quietly
def train_together(jobs: Sequence[Job]) -> list[Trained]:
    """The jobs have one model, a built-in task and one rule, and the longest comes first. `parts` come alone."""
    first, model, task = jobs[0], jobs[0].model, cast(Supervised | Anomaly, jobs[0].model.task)
    xp, numbers = namespace(first.start.parameters), itertools.count()
    starts = [job.start.parameters for job in jobs]  # only read, so a large one need not be copied
    received = model.layout.array(starts[0][None] if len(jobs) == 1 and model.layout.spills else xp.stack(starts))
    states = [Moving(part, first) for part in split(model.layout.parameters, received)]
    whitening, bounded = stacked([job.whitening for job in jobs]), is_bounded(first)
    active, losses = len(jobs), zeros(len(jobs), received)  # jobs that are done drop off the end
    parts = ([part] for part in first.in_parts()) if len(jobs) == 1 else [jobs]
    for batches in itertools.chain.from_iterable(map(_batches, parts)):
        seen = []
        for batch in batches:
            if len(batch.y) < active:
                active = len(batch.y)
                for state in states:
                    state.keep(active)
            lr = first.lr * first.lr_factor * (first.step_factor(next(numbers)) if first.step_factor else 1)
            outputs, found = _gradients(first, [state.weights for state in states], batch)
            if first.proximal:
                found = list(map(Moving.with_pull, states, found))
            plain = found.copy()
            whiten(whitening, found)
            if bounded:
                slope = xp.stack(list(map(Gradient.dot, plain, found))).sum(0)
                share = allowed_share(first, (task.losses(outputs, batch.y) * batch.shares).sum(1), lr * slope)
                found = [gradient.times(share) for gradient in found]
            for state, gradient in zip(states, found, strict=True):
                state.step(gradient, lr)
            seen.append((outputs, batch.y, batch.shares))
        _add_losses(losses, task, seen)

    trained = concatenate([state.all.reshape(len(jobs), -1) for state in states], 1)
    return [
        Trained(Weights(parameters, job.start.buffers), {TRAIN_LOSS: loss / job.steps})
        for job, parameters, loss in zip(jobs, trained, to_numpy(losses).tolist(), strict=True)
    ]


def _gradients(job: Job, weights: Sequence[Array], batch: Batch) -> tuple[Array, list[Gradient]]:
    """The outputs that the loss is of, as (jobs, outputs, rows), and the gradient of each of `weights`."""
    trace = job.model.passes.trace(weights, batch.inputs)
    outputs = trace.outputs if batch.offsets is None else trace.outputs + batch.offsets
    error = cast(Supervised | Anomaly, job.model.task).loss_gradient(outputs, batch.y)
    error *= batch.shares[:, None]
    return outputs, trace.gradients(error)


def _add_losses(totals: Array, task: Supervised | Anomaly, seen: Sequence[tuple[Array, Array, Array]]) -> None:
    """From each step's outputs, labels and shares. Steps of one shape go together, which costs far less."""
    for _, steps in itertools.groupby(seen, lambda step: step[1].shape):
        outputs, y, shares = (concatenate(parts, -1) for parts in zip(*steps, strict=True))
        totals[: len(y)] += (task.losses(outputs, y) * shares).sum(1)


def _batches(jobs: Sequence[Job]) -> Iterator[Iterator[Batch]]:
    """One for each step, of the jobs that still run, several steps at a time."""
    model, rows = jobs[0].model, cast(Examples[Array] | Windows[Array], joined([job.rows for job in jobs]))
    importance, offsets = np.concatenate([to_numpy(job.row_weights) for job in jobs]), None
    labels, placed = to_numpy(rows.y), model.layout.array
    if any(job.offsets is not None for job in jobs):
        none = np.zeros(model.spec.outputs, np.float32)
        offsets = placed(np.stack([none if job.offsets is None else to_numpy(job.offsets) for job in jobs])[..., None])
    if isinstance(rows, Windows):
        stored, each = None, math.prod(model.spec.shape) * sum(len(job.batches[0]) for job in jobs)
        ahead = min(STEPS_AHEAD, max(1, min(WINDOW_VALUES, len(jobs) * WINDOW_VALUES_OF_A_JOB) // each))
    else:
        stored = resident(model.spec.at_hand(rows).x, model.device)
        ahead = STEPS_AHEAD_WITH_CODES if stored.shape[1:] != model.spec.shape else STEPS_AHEAD

    def steps(start: int) -> Iterator[Batch]:
        numbers, shares, widths, counts = _laid_out(jobs, slice(start, start + ahead))
        y, shares = placed(labels[numbers]), placed(shares * importance[numbers])
        if (x := stored) is None:
            x, numbers = placed(rows.take(numbers.ravel()).x), np.arange(numbers.size).reshape(numbers.shape)
        places, take = like(numbers, x), kernels(x).rows
        for width, count, end in zip(widths, counts, itertools.accumulate(counts), strict=True):
            lines = slice(end - count, end) if width == numbers.shape[1] else (slice(end - count, end), slice(width))
            inputs = model.inputs(take(x, places[lines].reshape(-1))).reshape(count, width, *model.spec.shape)
            yield Batch(inputs, y[lines], shares[lines], None if offsets is None else offsets[:count])

    return map(steps, range(0, len(jobs[0].batches), ahead))


def _laid_out(jobs: Sequence[Job], steps: slice) -> tuple[Indices, np.ndarray, list[int], list[int]]:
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
    return order[begin + columns % size], shares, widths.tolist(), running.sum(1).tolist()

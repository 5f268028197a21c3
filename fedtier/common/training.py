"""SGD with a proximal L1 step, for many jobs at once. Devices train with it and edges fine-tune with it."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fedtier.common.examples import Examples, Rows
from fedtier.common.layout import join, named, split
from fedtier.common.model import Model
from fedtier.common.seeds import torch_seeded
from fedtier.common.threads import each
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


def proximal_step(delta: Tensor, threshold: float) -> Tensor:
    """Soft-threshold `weights − received`, in place. What is within `threshold` of zero becomes exactly zero."""
    torch.ops.aten.softshrink.out(delta, threshold, out=delta)
    return delta


def train(jobs: Sequence[Job]) -> list[Weights]:
    """The weights that each job ends with."""
    groups = chunks(jobs)
    in_turn = any(job.model.random for job in jobs)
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
    first, layout = jobs[0], jobs[0].model.layout
    # Every tensor below has one row per job. Jobs that are done drop off the end.
    weights = [part.clone() for part in split(layout.parameters, torch.stack([job.start.parameters for job in jobs]))]
    buffers = named(layout.buffers, split(layout.buffers, first.start.buffers))
    received: dict[int, Tensor] = {}
    deltas: dict[int, Tensor] = {}
    velocities: dict[int, Tensor] = {}
    x, y = (
        (torch.cat([job.rows.x for job in jobs]), torch.cat([job.rows.y for job in jobs]))
        if jobs[1:]
        else (first.rows.x, first.rows.y)
    )
    importance = torch.cat([job.model.task.row_weights(job.rows.y) for job in jobs])

    with torch_seeded(first.seed) if first.model.random else nullcontext():
        for step, (rows, shares) in enumerate(_schedule(jobs)):
            active = len(rows)
            batch = Examples(x.index_select(0, rows.flatten()), y.index_select(0, rows.flatten()))
            gradients = _gradients(
                first.model, [w[:active] for w in weights], buffers, batch, shares * importance[rows]
            )
            for i, gradient in enumerate(gradients):
                if step == 0:
                    # Batched products give transposed gradients. Sums are several times faster in one memory order.
                    weights[i] = torch.empty_like(gradient).copy_(weights[i])
                    if first.l1:
                        received[i], deltas[i] = weights[i].clone(), torch.zeros_like(weights[i])
                    if first.momentum:
                        velocities[i] = torch.zeros_like(weights[i])
                if first.decay:
                    gradient = gradient.add(weights[i][:active], alpha=first.decay)
                direction = velocities[i][:active].mul_(first.momentum).add_(gradient) if first.momentum else gradient
                if first.l1:
                    delta = proximal_step(deltas[i][:active].sub_(direction, alpha=first.lr), first.lr * first.l1)
                    torch.add(received[i][:active], delta, out=weights[i][:active])
                else:
                    weights[i][:active].sub_(direction, alpha=first.lr)

    ended = join(layout.buffers, buffers, torch.float64)
    return [
        Weights(join(layout.parameters, named(layout.parameters, [w[i] for w in weights]), torch.float32), ended)
        for i in range(len(jobs))
    ]


def _schedule(jobs: Sequence[Job]) -> list[tuple[Tensor, Tensor]]:
    """Per step, (active jobs, batch) row numbers into the joined rows, and each row's share of its job's loss."""
    offsets = np.cumsum([0] + [len(job.rows) for job in jobs])
    steps = []
    for step in range(len(jobs[0].batches)):
        batches = [job.batches[step] for job in jobs if step < len(job.batches)]
        sizes = np.array([len(batch) for batch in batches])[:, None]
        # Short batches are padded with rows of no weight. BatchNorm refuses a single row, so that is doubled.
        columns = np.arange(max(2, sizes.max()))
        rows = (
            np.concatenate(batches)[np.cumsum(sizes)[:, None] - sizes + columns % sizes] + offsets[: len(sizes), None]
        )
        steps.append((torch.from_numpy(rows), torch.from_numpy(((columns < sizes) / sizes).astype(np.float32))))
    return steps


@torch.enable_grad()
def _gradients(
    model: Model, weights: Sequence[Tensor], buffers: dict[str, Tensor], batch: Examples, shares: Tensor
) -> Sequence[Tensor]:
    slots, inputs = model.layout.parameters, model.task.inputs(batch.x)
    if len(shares) == 1:
        leaves = [w[0].detach().requires_grad_() for w in weights]
        tensors = named(slots, leaves) | buffers
        outputs = model.forward(tensors, inputs, training=True)
        buffers.update({name: tensors[name].detach() for name in buffers})
    else:
        leaves = [w.detach().requires_grad_() for w in weights]
        outputs = vmap(model.forward)(
            named(slots, leaves), torch.unflatten(inputs, 0, shares.shape), training=True
        ).flatten(0, 1)
    loss = model.losses(outputs, batch.y) @ shares.flatten()
    gradients = [gradient.to_dense() for gradient in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    return [gradient[None] for gradient in gradients] if len(shares) == 1 else gradients

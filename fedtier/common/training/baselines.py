"""The model trained in one place, without federation: what a fleet has to beat, or would like to reach."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.optim.adam import adam  # the optimiser's class would import dynamo, which takes over a second

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.model import Model
from fedtier.common.runtime.seeds import Stream, derive, generator
from fedtier.common.runtime.threads import FEW_PARAMETERS, one_thread_per_operation
from fedtier.common.task.examples import Examples
from fedtier.common.task.sampling import batches_by_steps
from fedtier.common.training.decay import decay_for, effective_rows, follows_data

BATCH = 64
EPOCHS = 20
LEAST_STEPS = 200
LEAST_STEPS_WITH_DECAY = 600  # decay goes on simplifying a model long after it fits its rows
MOST_STEPS = 20_000
MOST_WORK = 4e9  # steps × parameters, unless that leaves fewer than `FEW_EPOCHS`
FEW_EPOCHS = 5
MOST_RATE = 0.02
WARM_UP = 0.1  # share of the steps


def trained_alone(model: Model, rows: Examples, settings: Settings, name: str) -> Weights:
    """Adam on the loss that the fleet minimises, from its initial weights. `name` keys the random draws."""
    if not len(rows):
        return model.initial
    layout, importance = model.layout, model.spec.row_weights(rows.y)
    tensors = model.tensors(model.initial)
    optimiser = _Adam(model.leaves(tensors), decay := decay_alone(model, rows, settings))
    steps = steps_for(len(rows), layout.total, decay)
    batches = batches_by_steps(len(rows), BATCH, steps, generator(settings.seed, "alone", name))
    with (
        one_thread_per_operation() if layout.total < FEW_PARAMETERS else nullcontext(),
        Stream(derive(settings.seed, "alone", name)) if model.random else nullcontext(),
        torch.enable_grad(),
    ):
        for step, batch in enumerate(batches):
            batch = batch.repeat(2) if len(batch) == 1 else batch  # BatchNorm refuses a single row
            some = rows.take(batch)
            outputs = model.forward(tensors, model.inputs(some.x), training=True).cpu()
            loss = model.losses(outputs, some.y) @ importance[batch] / len(batch)
            optimiser.step(loss, rate(step, steps, layout.size))
    return layout.weights(tensors)


def decay_alone(model: Model, rows: Examples, settings: Settings) -> float:
    """The fleet's decay suits all of its rows, and fewer need more. Halfway there did best on held-out rows."""
    fleet = settings.client.decay or 0.0
    if not follows_data(settings, model.spec):
        return fleet
    return max(fleet, math.sqrt(fleet * decay_for(effective_rows(rows.y, bool(model.spec.shares)))))


def steps_for(rows: int, parameters: int, decay: float) -> int:
    epoch = rows / BATCH
    wanted = max(EPOCHS * epoch, LEAST_STEPS_WITH_DECAY if decay else LEAST_STEPS)
    return math.ceil(min(wanted, MOST_STEPS, max(MOST_WORK / parameters, FEW_EPOCHS * math.ceil(epoch))))


def rate(step: int, steps: int, parameters: int) -> float:
    """A short rise, then a cosine to zero. Adam moves every weight alike, so wider layers need a lower peak."""
    peak = min(MOST_RATE, 1.4 / math.sqrt(parameters))
    return peak * min(1.0, (step + 1) / (WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


class _Adam:
    def __init__(self, parameters: list[Tensor], decay: float) -> None:
        self._parameters, self._decay = parameters, decay
        self._means, self._squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self._counts = [p.new_zeros(()) for p in parameters]  # the fused step wants them on the parameters' device

    def step(self, loss: Tensor, lr: float) -> None:
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        # The fused step pairs entries by their place in memory.
        gradients = [
            g if not g.is_sparse and g.stride() == p.stride() else torch.empty_like(p).copy_(g.to_dense())
            for g, p in zip(found, self._parameters, strict=True)
        ]
        with torch.no_grad():
            adam(
                self._parameters, gradients, self._means, self._squares, [], self._counts, fused=True,
                lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=self._decay, amsgrad=False, maximize=False,
            )  # fmt: skip

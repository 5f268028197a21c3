"""The model trained in one place, without federation: what a fleet has to beat, or would like to reach."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import Settings
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.runtime.arrays import Array
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.runtime.threads import FEW_PARAMETERS, one_thread_per_operation
from fedtier.common.task.examples import RowsOf
from fedtier.common.task.sampling import batches_by_steps
from fedtier.common.training.decay import decay_for, effective_rows, follows_data
from fedtier.common.training.job import Job

BATCH = 64
EPOCHS = 20
LEAST_STEPS = 200
LEAST_STEPS_WITH_DECAY = 600  # decay goes on simplifying a model long after it fits its rows
MOST_STEPS = 20_000
MOST_WORK = 4e9  # steps × parameters, unless that leaves fewer than `FEW_EPOCHS`
FEW_EPOCHS = 5
ADAPTING_STEPS, MOST_BATCHES = 1000, 4
MOST_RATE = 0.02
WARM_UP = 0.1  # share of the steps


class Schedule(NamedTuple):
    steps: int
    decay: float
    batches: int = 1  # how many of the usual batches each step takes


def schedule_alone(model: AbstractModel, rows: RowsOf[Array], settings: Settings) -> Schedule:
    return Schedule(steps_alone(model, rows, settings), decay_alone(model, rows, settings))


def schedule_to_adapt(model: AbstractModel, rows: RowsOf[Array], settings: Settings) -> Schedule:
    """A trained model needs fewer steps, so many rows get fewer passes, and larger batches where those surely fit."""
    steps, decay, _ = schedule_alone(model, rows, settings)
    spare = steps // ADAPTING_STEPS
    if spare < 2 or not model.supervised or model.layout.total >= FEW_PARAMETERS:
        return Schedule(steps, decay)
    return Schedule(steps // min(spare, 2 * MOST_BATCHES), decay, min(spare, MOST_BATCHES))


def trained_alone(
    model: AbstractModel, rows: RowsOf[Array], settings: Settings, name: str, schedule: Schedule | None = None
) -> Weights:
    """Minimise the fleet's loss from its initial weights. `name` keys the random draws."""
    return trained_from(model.initial, model, rows, settings, name, schedule) if len(rows) else model.initial


def trained_from(
    start: Weights,
    model: AbstractModel,
    rows: RowsOf[Array],
    settings: Settings,
    name: str,
    schedule: Schedule | None = None,
) -> Weights:
    """The optimiser is the task's own, or the devices' AdamW, or else Adam at a rate that suits the model's size."""
    keys, (steps, decay, many) = (settings.seed, "alone", name), schedule or schedule_alone(model, rows, settings)
    batches = batches_by_steps(len(rows), many * batch_alone(model, settings), steps, generator(*keys))
    peak = min(MOST_RATE, 1.4 / math.sqrt(model.layout.size))  # Adam moves every weight alike, so wide layers need less
    job = Job(
        model, start, rows, batches, peak, seed=derive(*keys), decay=decay,
        optimizer="adam", step_factor=lambda step: rate_factor(step, steps),
    )  # fmt: skip
    if settings.client.optimizer == "adamw":
        job = replace(job, optimizer="adamw", lr=settings.client.lr)
    with one_thread_per_operation() if model.layout.total < FEW_PARAMETERS else nullcontext():
        return model.train_alone(job).weights


def batch_alone(model: AbstractModel, settings: Settings) -> int:
    """Under a user's task, the devices' batch is the only one known to fit in memory."""
    return BATCH if model.supervised else settings.client.batch


def steps_alone(model: AbstractModel, rows: RowsOf[Array], settings: Settings) -> int:
    return steps_for(len(rows) / batch_alone(model, settings), model.layout.total, decay_alone(model, rows, settings))


def decay_alone(model: AbstractModel, rows: RowsOf[Array], settings: Settings) -> float:
    """The fleet's decay suits all of its rows, and fewer need more. Halfway there did best on held-out rows."""
    fleet = settings.client.decay or 0.0
    if not follows_data(settings, model.spec):
        return fleet
    return max(fleet, math.sqrt(fleet * decay_for(effective_rows(rows.y, bool(model.spec.shares)))))


def steps_for(epoch: float, parameters: int, decay: float) -> int:
    """`epoch` is the number of steps that one pass over the rows takes."""
    wanted = max(EPOCHS * epoch, LEAST_STEPS_WITH_DECAY if decay else LEAST_STEPS)
    return math.ceil(min(wanted, MOST_STEPS, max(MOST_WORK / parameters, FEW_EPOCHS * math.ceil(epoch))))


def rate_factor(step: int, steps: int) -> float:
    """A short rise, then a cosine to zero."""
    return min(1.0, (step + 1) / (WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2

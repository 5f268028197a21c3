"""What a device does with an order: the job that it trains, and the reply that it makes of the result."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.compression.outbox import Outbox, drafts
from fedtier.common.compression.update import Update, Weights, difference, finite
from fedtier.common.config.settings import DEFAULT_STEPS, Client
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import Reply
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.task.examples import Examples, TaskSpec, joined
from fedtier.common.task.sampling import batches_by_epochs, batches_by_steps, class_wise, first_sample
from fedtier.common.training.trainer import Job

REFERENCE_ROWS = 500
# Full class weights make a few rows of a rare class count like hundreds. Calibration takes over half the job.
WEIGHTING = 0.5
_thread = threading.local()


def strength(settings: Client, rows: int) -> float:
    """λ. The noise in a gradient from n rows falls as 1/√n, so a device with fewer rows is held closer."""
    return settings.l1 * (math.sqrt(REFERENCE_ROWS / rows) if settings.l1_rule == "data" else 1.0)


@dataclass(frozen=True, eq=False)
class SelfValidation:
    """The first sample, and the model received. Simulated devices that were sent the same share one."""

    scorer: ValidationSet
    quality: float


@dataclass(frozen=True)
class Prepared:
    instruction: TrainInstruction
    rows: int
    validation: SelfValidation
    job: Job
    outbox: Outbox


def _self_validation(setup: RunSetup, weights: Weights, server_round: int) -> SelfValidation:
    sample = first_sample(setup.shared, setup.settings.client.sample, setup.settings.seed, server_round)
    scorer = ValidationSet(setup.model, weights, sample)
    return SelfValidation(scorer, scorer.qualities([scorer.unchanged()])[0] if len(sample) else 0.0)


def self_validation_for(instruction: TrainInstruction) -> SelfValidation:
    if not hasattr(_thread, "yardstick"):  # a thread serves the devices of an edge one after another
        _thread.validation = functools.lru_cache(maxsize=1)(_self_validation)
    found: SelfValidation = _thread.validation(instruction.setup, instruction.weights, instruction.round_id[0])
    return found


def calibration(spec: TaskSpec, y: Tensor, own: int) -> tuple[Tensor | None, Tensor | None]:
    """Offsets to the outputs in the loss, and the rows' weights. The first `own` of `y` are the device's labels.

    An offset is the log of how much commoner a class is in these rows than the model should take it to be. It explains
    the device's skew, which the weights then need not learn.
    """
    if not spec.prior and not spec.shares:
        return None, None
    counts = np.bincount(y.numpy(), minlength=spec.outputs) + 0.5
    if not spec.shares:
        return torch.from_numpy(np.log(counts / counts.sum() / spec.prior, dtype=np.float32)), None
    # Where a row was recorded often tells something of its class, which balancing each device by itself would lose.
    # So a device goes by its own rows only if nobody knows the fleet's.
    shares = torch.tensor(spec.prior or counts / counts.sum(), dtype=torch.float32)
    importance = (shares**-WEIGHTING / (shares ** (1 - WEIGHTING)).sum())[y]
    if spec.prior:
        importance[own:] *= spec.outputs * shares[y[own:]]  # the first sample is balanced already
    return (1 - WEIGHTING) * (shares * spec.outputs).log(), importance


def job_for(instruction: TrainInstruction, name: str, own: Examples, sample: Examples) -> Job:
    """Train on the device's rows together with the first sample."""
    settings = instruction.setup.settings.client
    # A flat round draws as a first edge round does, so that edges alone change nothing.
    keys = (instruction.setup.settings.seed, "train", instruction.round_id[0], max(1, instruction.round_id[1]), name)
    if settings.mix and len(sample) > settings.mix * len(own):
        # Every device has the same sample. Where it outnumbers their own rows, the fleet learns little else.
        sample = sample.take(class_wise(sample.y, math.ceil(settings.mix * len(own)), generator(*keys, "mix")))
    rows = joined([own, sample]) if len(sample) else own
    if settings.epochs:
        batches = batches_by_epochs(len(rows), settings.batch, settings.epochs, generator(*keys))
    else:
        batches = batches_by_steps(len(rows), settings.batch, settings.steps or DEFAULT_STEPS, generator(*keys))
    # Without the first sample, a device with one class would have nothing to tell it from, and would learn nothing.
    offsets, importance = (
        calibration(instruction.setup.model.spec, rows.y, len(own))
        if settings.calibrate and len(sample)
        else (None, None)
    )
    l1 = strength(settings, len(own))
    return Job(
        instruction.setup.model,
        instruction.weights,
        rows,
        batches,
        settings.lr,
        settings.momentum,
        l1,
        derive(*keys),
        settings.decay or 0.0,
        offsets,
        importance,
        settings.l1_once,
    )


def validate(validation: SelfValidation, updates: Sequence[Update], tolerance: float) -> list[bool]:
    """Skewed rows always cost something on a balanced sample, hence the tolerance."""
    if not len(validation.scorer.rows):
        return [True] * len(updates)
    return [quality >= validation.quality - tolerance for quality in validation.scorer.qualities(updates)]


def finish(prepared: Sequence[Prepared], trained: Sequence[Weights]) -> list[Reply]:
    """Each device's update, if the model that the edge will make of it passes validation. All are of one run."""
    setup, owed = prepared[0].instruction.setup, {}
    replies = [Reply(one.instruction.round_id, "abstained", reason="diverged") for one in prepared]
    for i, (one, weights) in enumerate(zip(prepared, trained, strict=True)):
        one.outbox.settle(one.instruction)
        delta = difference(weights, one.instruction.weights)
        if finite(delta.values, delta.buffers):
            owed[i] = one.outbox.with_residual(one.instruction, delta)
    drafted = dict(zip(owed, drafts(setup, list(owed.values()), setup.from_devices), strict=True))
    for validation in {prepared[i].validation for i in drafted}:
        own = [i for i in drafted if prepared[i].validation is validation]
        passed = validate(validation, [drafted[i].update for i in own], setup.settings.client.tolerance)
        for i, valid in zip(own, passed, strict=True):
            one, draft = prepared[i], drafted[i]
            if valid:
                one.outbox.sent(one.instruction, draft)
                replies[i] = Reply(one.instruction.round_id, "update", memoryview(draft.encoded), one.rows)
            else:
                replies[i] = Reply(one.instruction.round_id, "abstained", reason="validation")
    return replies

"""What a device does with an order: the job that it trains, and the reply that it makes of the result."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtier.common.aggregation.scoring import Scorer
from fedtier.common.compression.outbox import Outbox, drafts
from fedtier.common.compression.update import Update, Weights, difference, finite
from fedtier.common.config.settings import DEFAULT_STEPS, Client
from fedtier.common.protocol.inbox import Order
from fedtier.common.protocol.messages import Reply
from fedtier.common.protocol.run_setup import Briefing
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.task.examples import Examples, Task, joined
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
class Yardstick:
    """The first sample, and the model received. Simulated devices that were sent the same share one."""

    scorer: Scorer
    quality: float


@dataclass(frozen=True)
class Prepared:
    order: Order
    rows: int
    yardstick: Yardstick
    job: Job
    outbox: Outbox


def _yardstick(briefing: Briefing, weights: Weights, server_round: int) -> Yardstick:
    sample = first_sample(briefing.shared, briefing.settings.client.sample, briefing.settings.seed, server_round)
    scorer = Scorer(briefing.model, weights, sample)
    return Yardstick(scorer, scorer.qualities([scorer.unchanged()])[0] if len(sample) else 0.0)


def yardstick_for(order: Order) -> Yardstick:
    if not hasattr(_thread, "yardstick"):  # a thread serves the devices of an edge one after another
        _thread.yardstick = functools.lru_cache(maxsize=1)(_yardstick)
    found: Yardstick = _thread.yardstick(order.briefing, order.weights, order.turn[0])
    return found


def calibration(task: Task, y: Tensor, own: int) -> tuple[Tensor | None, Tensor | None]:
    """Offsets to the outputs in the loss, and the rows' weights. The first `own` of `y` are the device's labels.

    An offset is the log of how much commoner a class is in these rows than the model should take it to be. It explains
    the device's skew, which the weights then need not learn.
    """
    if not task.prior and not task.shares:
        return None, None
    counts = np.bincount(y.numpy(), minlength=task.outputs) + 0.5
    if not task.shares:
        return torch.from_numpy(np.log(counts / counts.sum() / task.prior, dtype=np.float32)), None
    # Where a row was recorded often tells something of its class, which balancing each device by itself would lose.
    # So a device goes by its own rows only if nobody knows the fleet's.
    shares = torch.tensor(task.prior or counts / counts.sum(), dtype=torch.float32)
    importance = (shares**-WEIGHTING / (shares ** (1 - WEIGHTING)).sum())[y]
    if task.prior:
        importance[own:] *= task.outputs * shares[y[own:]]  # the first sample is balanced already
    return (1 - WEIGHTING) * (shares * task.outputs).log(), importance


def job_for(order: Order, name: str, own: Examples, sample: Examples) -> Job:
    """Train on the device's rows together with the first sample."""
    settings = order.briefing.settings.client
    # A flat round draws as a first edge round does, so that edges alone change nothing.
    keys = (order.briefing.settings.seed, "train", order.turn[0], max(1, order.turn[1]), name)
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
        calibration(order.briefing.model.task, rows.y, len(own)) if settings.calibrate and len(sample) else (None, None)
    )
    l1 = strength(settings, len(own))
    return Job(
        order.briefing.model,
        order.weights,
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


def validate(yardstick: Yardstick, updates: Sequence[Update], tolerance: float) -> list[bool]:
    """Skewed rows always cost something on a balanced sample, hence the tolerance."""
    if not len(yardstick.scorer.rows):
        return [True] * len(updates)
    return [quality >= yardstick.quality - tolerance for quality in yardstick.scorer.qualities(updates)]


def finish(prepared: Sequence[Prepared], trained: Sequence[Weights]) -> list[Reply]:
    """Each device's update, if the model that the edge will make of it passes validation. All are of one run."""
    briefing, owed = prepared[0].order.briefing, {}
    replies = [Reply(one.order.turn, "abstained", reason="diverged") for one in prepared]
    for i, (one, weights) in enumerate(zip(prepared, trained, strict=True)):
        one.outbox.settle(one.order)
        delta = difference(weights, one.order.weights)
        if finite(delta.values, delta.buffers):
            owed[i] = one.outbox.owing(one.order, delta)
    drafted = dict(zip(owed, drafts(briefing, list(owed.values()), briefing.from_devices), strict=True))
    for yardstick in {prepared[i].yardstick for i in drafted}:
        own = [i for i in drafted if prepared[i].yardstick is yardstick]
        passed = validate(yardstick, [drafted[i].update for i in own], briefing.settings.client.tolerance)
        for i, valid in zip(own, passed, strict=True):
            one, draft = prepared[i], drafted[i]
            if valid:
                one.outbox.sent(one.order, draft)
                replies[i] = Reply(one.order.turn, "update", memoryview(draft.encoded), one.rows)
            else:
                replies[i] = Reply(one.order.turn, "abstained", reason="validation")
    return replies

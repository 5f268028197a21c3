"""What a device does with an order: the job that it trains, and the reply that it makes of the result."""

import math

from fedtier.common.codec import encode
from fedtier.common.examples import Examples, joined
from fedtier.common.inbox import Order
from fedtier.common.metrics import quality
from fedtier.common.model import Model
from fedtier.common.protocol import Reply
from fedtier.common.sampling import batches_by_epochs, batches_by_steps, first_sample
from fedtier.common.seeds import derive, generator
from fedtier.common.settings import Client
from fedtier.common.training import Job
from fedtier.common.update import Weights, applied, difference, finite, sparse

DEFAULT_STEPS = 20
REFERENCE_ROWS = 500


def strength(settings: Client, rows: int) -> float:
    """λ. The noise in a gradient from n rows falls as 1/√n, so a device with fewer rows is held closer."""
    return settings.l1 * (math.sqrt(REFERENCE_ROWS / rows) if settings.l1_rule == "data" else 1.0)


def sample_for(order: Order) -> Examples:
    settings = order.briefing.settings
    return first_sample(order.briefing.shared, settings.client.sample, settings.seed, order.turn[0])


def job_for(order: Order, name: str, own: Examples, sample: Examples) -> Job:
    """Train on the device's rows together with the first sample."""
    settings = order.briefing.settings.client
    rows = joined([own, sample]) if len(sample) else own
    # A flat round draws as a first edge round does, so that edges alone change nothing.
    keys = (order.briefing.settings.seed, "train", order.turn[0], max(1, order.turn[1]), name)
    if settings.epochs:
        batches = batches_by_epochs(len(rows), settings.batch, settings.epochs, generator(*keys))
    else:
        batches = batches_by_steps(len(rows), settings.batch, settings.steps or DEFAULT_STEPS, generator(*keys))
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
    )


def validates(model: Model, received: Weights, candidate: Weights, sample: Examples, tolerance: float) -> bool:
    """Skewed rows always cost something on a balanced sample, hence the tolerance."""
    return quality(model, candidate, sample) >= quality(model, received, sample) - tolerance


def reply_for(order: Order, trained: Weights, rows: int, sample: Examples) -> Reply:
    """The update, if the model that the edge will make of it passes validation."""
    settings, model = order.briefing.settings.client, order.briefing.model
    update = difference(trained, order.weights)
    if not finite(update.values, update.buffers):
        return Reply(order.turn, "abstained", reason="diverged")
    if settings.l1:
        update = sparse(update)
    if len(sample) and not validates(model, order.weights, applied(order.weights, update), sample, settings.tolerance):
        return Reply(order.turn, "abstained", reason="validation")
    return Reply(order.turn, "update", memoryview(encode(update, model.layout)), rows)

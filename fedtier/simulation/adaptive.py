"""An attacker that knows our screening and the shared rows, and does as much harm as they let through."""

import dataclasses

import torch

from fedtier.common.aggregation import reference_update
from fedtier.common.evidence import Bench
from fedtier.common.inbox import Order
from fedtier.common.screening import LONGEST, fault
from fedtier.common.training import Job, train
from fedtier.common.update import Update, difference
from fedtier.simulation.attacks import flipped_labels

POISONS = (1.0, 0.7, 0.5, 0.35, 0.2, 0.1)


def adaptive_update(order: Order, job: Job, honest: Update) -> Update:
    """The most poisonous blend of an honest and a mislabelled update that passes, as long as clipping allows.

    Each attacker blends its own two, so no two are copies, and each keeps its standing by agreeing with the rows.
    """
    model, settings, shared = order.briefing.model, order.briefing.settings, order.briefing.shared
    poison = difference(train([dataclasses.replace(job, rows=flipped_labels(job.rows, model.task))])[0], order.weights)
    if not len(shared):
        return poison
    rows = shared.take(torch.arange(len(shared)).numpy()[:: max(1, len(shared) // 250)])
    bench = Bench(model, order.weights, rows)
    reference = bench.examine(reference_update(model, settings, order.weights, rows, (*order.turn, "adaptive")))
    good, bad = (torch.nn.functional.normalize(update.values, dim=0) for update in (honest, poison))
    length = max(LONGEST * reference.length, float(torch.linalg.vector_norm(honest.values)))
    for share in POISONS:
        blend = Update(length * torch.nn.functional.normalize(good.lerp(bad, share), dim=0), None, honest.buffers)
        found = bench.examine(blend)
        if not fault(found, reference) and found.agreement >= 0:
            return blend
    return honest

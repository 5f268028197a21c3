"""What the two kinds of screening share: their result, their reasons for a rejection, and the bound on buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedtier.common.aggregation.thresholds import LATITUDE
from fedtier.common.compression.update import Update, Weights
from fedtier.common.model.abstract import AbstractModel

NOT_FINITE = "its loss is not finite"
NO_EFFECT = "it changes nothing"
WRONG_WAY = "its updates point the wrong way"


@dataclass(frozen=True)
class Screened:
    updates: dict[str, Update]  # those that pass, clipped
    shares: dict[str, float]  # of the mean
    reasons: dict[str, str]  # for the others


def with_bounded_buffers(update: Update, model: AbstractModel, base: Weights, usual: Sequence[float]) -> Update:
    """Statistics may move a few times their own size in a round. A huge variance would silence the whole model.

    `usual` says how far an ordinary update moves each buffer, or is empty if that is not known.
    """
    if not usual:
        return update
    buffers, before = update.buffers.clone(), base.buffers
    for slot, ordinary in zip(model.layout.buffers, usual, strict=True):
        span = slot.span
        most = LATITUDE * (float(before[span].norm()) + ordinary)
        if slot.dtype.is_floating_point and (moved := float((buffers[span] - before[span]).norm())) > most > 0:
            buffers[span] = before[span].lerp(buffers[span], most / moved)
    return Update(update.values, update.positions, buffers)

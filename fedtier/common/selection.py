"""Greedy aggregation: which candidates are worth averaging."""

import math
from collections.abc import Callable, Mapping

from fedtier.common.settings import Keep
from fedtier.common.threads import each
from fedtier.common.update import Update, Weights, applied

Loss = Callable[[Weights], float]


def candidate_losses(base: Weights, updates: Mapping[str, Update], loss: Loss) -> dict[str, float]:
    """The loss of each candidate: the model as one sender's update would leave it."""
    return dict(zip(updates, each(lambda name: loss(applied(base, updates[name])), list(updates)), strict=True))


def ranked(losses: Mapping[str, float]) -> list[str]:
    """Senders by loss, then by name. A loss that is not finite has no rank."""
    return sorted((name for name, value in losses.items() if math.isfinite(value)), key=lambda n: (losses[n], n))


def best_prefix(base: Weights, updates: Mapping[str, Update], order: list[str], loss: Loss) -> list[str]:
    """The first few of `order` whose average has the lowest loss. A tie goes to the longer prefix."""
    total, buffers = base.parameters.new_zeros(len(base.parameters)), base.buffers.new_zeros(len(base.buffers))
    best, lowest = 0, math.inf
    for count, name in enumerate(order, 1):
        updates[name].add_to(total)
        buffers += updates[name].buffers
        value = loss(Weights(base.parameters.add(total, alpha=1 / count), buffers / count))
        if value <= lowest:
            best, lowest = count, value
    return order[:best]


def select(
    base: Weights, updates: Mapping[str, Update], losses: Mapping[str, float], keep: Keep, loss: Loss
) -> list[str]:
    """The senders to average, in name order."""
    order = ranked(losses)
    if keep == "auto":
        return sorted(best_prefix(base, updates, order, loss))
    return sorted(
        order[: {"half": math.ceil(len(order) / 2), "all": len(order)}[keep] if isinstance(keep, str) else keep]
    )

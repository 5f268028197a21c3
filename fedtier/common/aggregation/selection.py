"""Greedy aggregation: which candidates are worth averaging."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtier.common.aggregation.steps import Measurements, Round, State, Step, StepResult, Updates
from fedtier.common.aggregation.thresholds import MARGIN
from fedtier.common.aggregation.verdicts import OUTRANKED
from fedtier.common.compression.update import Update, Weights, mean
from fedtier.common.config.settings import Keep

Loss = Callable[[Sequence[Update]], Tensor]  # (updates, held rows)
STANDARD_ERRORS = 2.0
MOST_EXCESS = 0.5  # as a share of the lowest loss
EVERY_PREFIX = 32  # every prefix up to this length is tried. Beyond it, each is a sixteenth longer than the last
MOST_VALUES = 1 << 23  # of the prefixes' averages that are scored at once


@dataclass(frozen=True)
class Select(Step):
    """Score each candidate on the held rows, and keep the best."""

    keep: Keep

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not updates:
            return StepResult(state, updates)
        each, shares = {n: one.update for n, one in updates.items()}, {n: one.share for n, one in updates.items()}
        if self.keep == "harmless":
            together = mean(state.weights, list(each.values()), list(shares.values()))
            after, before = round.quick.losses([together, round.quick.unchanged()])
            if after.isfinite().all() and not clearly_worse(after - MARGIN * before.mean().abs(), before):
                return StepResult(state, updates)
        losses = candidate_losses(each, round.validation.losses)
        kept = {n: updates[n] for n in select(state.weights, each, losses, self.keep, round.validation.losses, shares)}
        finite = {name: loss for name, loss in losses.items() if math.isfinite(loss)}
        rejected = {n: OUTRANKED if n in finite else "its loss is not finite" for n in updates if n not in kept}
        return StepResult(state, kept, Measurements(rejected, finite))


def candidate_losses(updates: Mapping[str, Update], loss: Loss) -> dict[str, float]:
    """The loss of each candidate: the model as one sender's update would leave it."""
    return dict(zip(updates, loss(list(updates.values())).mean(1).tolist(), strict=True))


def ranked(losses: Mapping[str, float]) -> list[str]:
    """Senders by loss, then by name. A loss that is not finite has no rank."""
    return sorted((name for name, value in losses.items() if math.isfinite(value)), key=lambda n: (losses[n], n))


def best_prefix(
    base: Weights,
    updates: Mapping[str, Update],
    order: list[str],
    loss: Loss,
    shares: Mapping[str, float] | None = None,
) -> list[str]:
    """The first few of `order` whose average has the lowest loss, or more if the rows cannot tell that from chance.

    Held pools are small. The strict minimum follows their noise, and leaves honest work out round after round.
    """
    by_count: dict[int, Tensor] = {}
    averages = _averages(base, [updates[name] for name in order], [shares[name] if shares else 1.0 for name in order])
    while some := dict(itertools.islice(averages, max(1, MOST_VALUES // len(base.parameters)))):
        found = zip(some, loss(list(some.values())), strict=True)
        by_count |= {count: losses for count, losses in found if losses.mean().isfinite()}
    if not by_count:
        return []
    lowest = min(by_count.values(), key=lambda losses: float(losses.mean()))
    return order[: max(count for count, losses in by_count.items() if not clearly_worse(losses, lowest))]


def _averages(base: Weights, updates: Sequence[Update], shares: Sequence[float]) -> Iterator[tuple[int, Update]]:
    """The prefixes to try, by their length."""
    total, buffers = torch.zeros_like(base.parameters), torch.zeros_like(base.buffers)
    weight, tried = 0.0, 0
    for count, (update, share) in enumerate(zip(updates, shares, strict=True), 1):
        weight += share
        update.add_to(total, share)
        buffers.add_(update.buffers, alpha=share)
        if count - tried >= 2 * tried // EVERY_PREFIX or count == len(updates):
            tried = count
            yield count, Update(total / weight, None, buffers / weight)


def clearly_worse(losses: Tensor, than: Tensor) -> bool:
    """Whether the mean difference, row by row, is beyond what chance gives."""
    excess = (losses - than).double()
    chance = STANDARD_ERRORS * float(excess.std(correction=0)) / math.sqrt(len(excess))
    # A huge loss on a few rows also inflates the standard error, so the allowance for chance is capped.
    return float(excess.mean()) > min(chance, MOST_EXCESS * abs(float(than.mean())))


def select(
    base: Weights,
    updates: Mapping[str, Update],
    losses: Mapping[str, float],
    keep: Keep,
    loss: Loss,
    shares: Mapping[str, float] | None = None,
) -> list[str]:
    """The senders to average, in name order."""
    order = ranked(losses)
    if keep in ("auto", "harmless"):
        return sorted(best_prefix(base, updates, order, loss, shares))
    count = {"half": math.ceil(len(order) / 2), "all": len(order)}[keep] if isinstance(keep, str) else keep
    return sorted(order[:count])

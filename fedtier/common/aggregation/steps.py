"""One round of an aggregator, from updates to the next model. The server and the edges differ only in their rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtier.common.aggregation.evidence import UpdateEvaluator
from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.aggregation.screening import Reputations, Screened, due, scale_of, screen
from fedtier.common.aggregation.selection import candidate_losses, select
from fedtier.common.aggregation.verdicts import OUTRANKED, Verdict
from fedtier.common.compression.update import Update, Weights, applied, difference, finite, mean
from fedtier.common.config.settings import DEFAULT_STEPS, Keep, Settings, Weighting
from fedtier.common.model.model import Model
from fedtier.common.protocol.messages import RoundId
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.task.examples import Examples
from fedtier.common.task.sampling import batches_by_steps, second_sample
from fedtier.common.training.trainer import Job, train

MOST_REFERENCE_STEPS = 200
RECENCY = 6
OVERSHOOT = 1.2  # times the loss without momentum; a little worse now is what makes momentum faster later
# Turns the kept updates, and the examples that each claims, into one update. None: it cannot.
Combine = Callable[[Weights, list[Update], list[int], RoundId], Update | None]


@dataclass(frozen=True)
class Tier:
    """An aggregator's rule and data."""

    name: str
    settings: Settings
    model: Model
    shared: Examples
    held: Examples
    weighting: Weighting = "equal"
    keep: Keep = "all"
    steps: int = 0  # of fine-tuning
    momentum: float = 0.0
    screen: bool = False
    gain: float = 1.0
    combine: Combine | None = None  # in place of the mean


@dataclass(frozen=True)
class State:
    weights: Weights
    velocity: Tensor | None = None
    residual: Tensor | None = None  # what compression has kept from the children so far


def aggregate(
    tier: Tier,
    state: State,
    updates: Mapping[str, Update],
    examples: Mapping[str, int],
    round_id: RoundId,
    record: Reputations,
) -> tuple[State, list[Verdict]]:
    """Screen, select, average, fine-tune, and step with momentum. `updates` are well formed."""
    base, senders = state.weights, sorted(updates)
    scorer = None
    if updates and (tier.screen or tier.keep != "all"):
        scorer = ValidationSet(
            tier.model, base, second_sample(tier.held, tier.settings.server.sample, tier.settings.seed, round_id[0])
        )
    passed = _admit(tier, scorer, {name: updates[name] for name in senders}, examples, round_id, record)
    kept, losses = _choose(tier, scorer, passed)
    step = _average(tier, base, passed, kept, examples, round_id)
    weights = fine_tune(tier, applied(base, step) if step else base, round_id)
    after = (
        with_momentum(state, weights, tier.momentum, tier.settings.server.nesterov)
        if step
        else State(weights, state.velocity)
    )
    if (
        step
        and scorer
        and tier.keep == "auto"
        and state.velocity is not None
        and overshoots(scorer, after.weights, weights)
    ):
        after = with_momentum(State(base), weights, tier.momentum, tier.settings.server.nesterov)
    if not finite(after.weights.parameters, after.weights.buffers):
        return state, [Verdict(name, "rejected", "the round's result is not finite") for name in senders]
    return after, [
        _verdict(name, bool(step) and name in kept, passed.reasons.get(name), losses.get(name)) for name in senders
    ]


def _admit(
    tier: Tier,
    scorer: ValidationSet | None,
    updates: dict[str, Update],
    examples: Mapping[str, int],
    round_id: RoundId,
    record: Reputations,
) -> Screened:
    claimed = tier.weighting == "examples"
    empty = {name: "no examples" for name in updates if not examples[name] and (claimed or tier.combine)}
    updates = {name: update for name, update in updates.items() if name not in empty}
    passed = Screened(updates, dict.fromkeys(updates, 1.0), {})
    if tier.screen and scorer and updates:
        evaluator = UpdateEvaluator(scorer)
        if due(record.scale, round_id[0]):
            reference = reference_update(tier.model, tier.settings, scorer.base, scorer.rows, (*round_id, tier.name))
            record.scale = scale_of(evaluator, reference, round_id[0])
        passed = screen(evaluator, updates, record)
    shares = {name: share * (examples[name] if claimed else 1) for name, share in passed.shares.items()}
    return Screened(passed.updates, shares, passed.reasons | empty)


def reference_update(
    model: Model, settings: Settings, base: Weights, rows: Examples, keys: tuple[int | str, ...]
) -> Update:
    """What a device would send if these were its rows."""
    client, keys = settings.client, (settings.seed, "reference", *keys)
    batches = batches_by_steps(
        len(rows), client.batch, min(client.steps or DEFAULT_STEPS, MOST_REFERENCE_STEPS), generator(*keys)
    )
    job = Job(model, base, rows, batches, client.lr, client.momentum, seed=derive(*keys), decay=client.decay or 0.0)
    return difference(train([job])[0], base)


def _choose(tier: Tier, scorer: ValidationSet | None, passed: Screened) -> tuple[list[str], dict[str, float]]:
    if tier.keep == "all" or scorer is None:
        return list(passed.updates), {}
    losses = candidate_losses(passed.updates, scorer.losses)
    return select(scorer.base, passed.updates, losses, tier.keep, scorer.losses, passed.shares), losses


def overshoots(scorer: ValidationSet, carried: Weights, plain: Weights) -> bool:
    """Whether momentum has carried the step so far that it had better start again from rest."""
    far, near = scorer.losses([difference(weights, scorer.base) for weights in (carried, plain)]).mean(1).tolist()
    return not far <= OVERSHOOT * near


def _average(
    tier: Tier, base: Weights, passed: Screened, kept: list[str], examples: Mapping[str, int], round_id: RoundId
) -> Update | None:
    if not kept:
        return None
    updates = [passed.updates[name] for name in kept]
    if tier.combine:
        step = tier.combine(base, updates, [examples[name] for name in kept], round_id)
    else:
        shares = [passed.shares[name] for name in kept]
        step = extrapolated(mean(base, updates, shares), updates, shares, tier.gain)
    return Update(step.values, step.positions, tier.model.layout.rounded(step.buffers)) if step else None


def extrapolated(step: Update, updates: Sequence[Update], shares: Sequence[float], most: float) -> Update:
    """Lengthen the mean, up to `most` times, as far as the updates have cancelled out in it (Jhunjhunwala et al. 2023).

    Sparse updates rarely share an entry, so their mean is short. Updates that agree are left as they are.
    """
    if most == 1:
        return step
    apart = sum(share * float(u.values @ u.values) for u, share in zip(updates, shares, strict=True)) / sum(shares)
    gain = apart / (2 * float(step.values @ step.values) or math.inf)
    return Update(step.values * min(most, gain), step.positions, step.buffers) if gain > 1 else step


def fine_tune(tier: Tier, weights: Weights, round_id: RoundId) -> Weights:
    """Train further on the shared pool."""
    if not tier.steps or not len(tier.shared):
        return weights
    settings = tier.settings
    keys = (settings.seed, "fine-tune", *round_id, tier.name)
    batches = batches_by_steps(len(tier.shared), settings.client.batch, tier.steps, generator(*keys))
    lr = settings.edge.lr or settings.client.lr
    return train(
        [Job(tier.model, weights, tier.shared, batches, lr, seed=derive(*keys), decay=settings.client.decay or 0.0)]
    )[0]


def with_momentum(state: State, target: Weights, momentum: float, nesterov: bool = False) -> State:
    """velocity ← momentum·velocity + (target − weights); weights ← weights + velocity. Buffers just follow."""
    if not momentum:
        return State(target)
    velocity = target.parameters - state.weights.parameters
    if state.velocity is not None:
        velocity = torch.add(velocity, state.velocity, alpha=momentum)
    parameters = target.parameters.add(velocity, alpha=momentum) if nesterov else state.weights.parameters + velocity
    return State(Weights(parameters, target.buffers), velocity)


def running_average(average: Weights, latest: Weights, rounds: int) -> Weights:
    """Mostly of the last fifth of the rounds, however many there will be (Shamir and Zhang 2013)."""
    share = (RECENCY + 1) / (rounds + RECENCY)
    return Weights(average.parameters.lerp(latest.parameters, share), latest.buffers)


def _verdict(name: str, kept: bool, reason: str | None, loss: float | None) -> Verdict:
    if kept:
        return Verdict(name, "kept", loss=loss)
    if loss is None:
        return Verdict(name, "rejected", reason or "too few updates for the strategy")
    if not math.isfinite(loss):
        return Verdict(name, "rejected", "its loss is not finite")
    return Verdict(name, "rejected", OUTRANKED, loss)

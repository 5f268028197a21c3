"""The steps that move the model: the mean of the updates, fine-tuning, momentum and the running average."""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.aggregation.steps import Round, State, Step, StepResult, Updates, without
from fedtier.common.aggregation.thresholds import LATITUDE, MARGIN
from fedtier.common.compression.update import Update, Weights, applied, difference, finite, mean
from fedtier.common.config.settings import DEFAULT_STEPS, Aggregation, Settings
from fedtier.common.task.examples import Rows
from fedtier.common.training.trainer import train

RECENCY = 6
SHRINKS = (0.0, 0.03, 0.1)


class WeighByExamples(Step):
    """Each update counts by the rows that its sender claims."""

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        weighed = {name: replace(one, share=one.share * one.examples) for name, one in updates.items()}
        return without(state, weighed, {name: "no examples" for name, one in updates.items() if not one.examples})


class WeighByBoundedExamples(Step):
    """Each update counts by its claimed rows, bounded near the median claim so that a lie gains little."""

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not updates:
            return StepResult(state, updates)
        usual = statistics.median_low(one.examples for one in updates.values()) or 1
        least = 1 / LATITUDE if len(round.held) else 0.0  # liars may set the median only where rows judge them
        weights = {name: min(LATITUDE, max(least, max(1, one.examples) / usual)) for name, one in updates.items()}
        return StepResult(state, {name: replace(one, share=one.share * weights[name]) for name, one in updates.items()})


def most_examples(settings: Settings, tier: str) -> int:
    """Under `bounded` weights, a device with a fixed number of steps counts for no more rows than they see.

    Claims are cut to this on arrival, since an edge passes their sum on. A Flower strategy gets them as they are.
    """
    client, of_devices = settings.client, tier == "edge" or not settings.topology.edges
    own: Aggregation = getattr(settings, tier)
    bounded, fixed = own.weighting == "bounded" and not own.strategy, not client.epochs and not client.source
    return (client.steps or DEFAULT_STEPS) * client.batch if of_devices and bounded and fixed else sys.maxsize


def moved_by(round: Round, state: State, step: Update) -> State:
    """The state with the combined update applied. The update's buffers are rounded to their own types."""
    rounded = Update(step.values, step.positions, round.model.layout.rounded(step.buffers))
    return replace(state, weights=applied(state.weights, rounded))


@dataclass(frozen=True)
class Mean(Step):
    gain: float = 1.0  # the most by which it is lengthened

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not updates:
            return StepResult(state, updates)
        each, shares = [one.update for one in updates.values()], [one.share for one in updates.values()]
        step = extrapolated(mean(state.weights, each, shares), each, shares, self.gain)
        moved = Weights(step.values.add_(state.weights.parameters), round.model.layout.rounded(step.buffers))
        return StepResult(replace(state, weights=moved), updates)


def extrapolated(step: Update, updates: Sequence[Update], shares: Sequence[float], most: float) -> Update:
    """Lengthen the mean, up to `most` times, as far as the updates have cancelled out in it (Jhunjhunwala et al. 2023).

    Sparse updates rarely share an entry, so their mean is short. Updates that agree are left as they are.
    """
    if most == 1:
        return step
    apart = sum(share * float(u.values @ u.values) for u, share in zip(updates, shares, strict=True)) / sum(shares)
    gain = apart / (2 * float(step.values @ step.values) or math.inf)
    return step.scaled(min(most, gain)) if gain > 1 else step


@dataclass(frozen=True)
class FineTune(Step):
    """Train further on public rows, with the devices' optimiser but without its momentum."""

    rows: Rows
    steps: int
    checked: bool = False  # in a round with updates, keep the result only if it lowers the held loss

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not len(self.rows):
            return StepResult(state, updates)
        job = round.job_on(self.rows, state.weights, self.steps, "fine-tune")
        (trained,) = train([replace(job, lr=round.settings.edge.lr or job.lr, momentum=0.0)])
        checked = self.checked and updates
        weights = best_of(round.quick, [state.weights, trained.weights]) if checked else trained.weights
        return StepResult(replace(state, weights=weights), updates)


def _mean_losses(validation: ValidationSet, candidates: Sequence[Weights]) -> torch.Tensor:
    losses: torch.Tensor = validation.losses([difference(weights, validation.base) for weights in candidates])
    return losses.mean(1)


def best_of(validation: ValidationSet, candidates: Sequence[Weights]) -> Weights:
    """The candidate with the lowest loss. A tie goes to the first."""
    return candidates[int(_mean_losses(validation, candidates).nan_to_num(math.inf).argmin())]


class Shrink(Step):
    """Weight decay whose strength the held rows choose anew in each round. Mostly they choose none."""

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not updates:
            return StepResult(state, updates)
        options = [Weights(state.weights.parameters * (1 - share), state.weights.buffers) for share in SHRINKS]
        return StepResult(replace(state, weights=best_of(round.validation, options)), updates)


@dataclass(frozen=True)
class Momentum(Step):
    momentum: float
    nesterov: bool = False
    restart: bool = False  # start again from rest when momentum carries the step too far

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not updates:
            return StepResult(state, updates)
        start = replace(state, weights=round.start.weights)
        after = with_momentum(start, state.weights, self.momentum, self.nesterov)
        if self.restart and state.velocity is not None and overshoots(round.quick, after.weights, state.weights):
            after = with_momentum(replace(start, velocity=None), state.weights, self.momentum, self.nesterov)
        return StepResult(after, updates)


def with_momentum(state: State, target: Weights, momentum: float, nesterov: bool = False) -> State:
    """velocity ← momentum·velocity + (target − weights); weights ← weights + velocity. Buffers just follow."""
    velocity = target.parameters - state.weights.parameters
    if state.velocity is not None:
        velocity = torch.add(velocity, state.velocity, alpha=momentum)
    parameters = target.parameters.add(velocity, alpha=momentum) if nesterov else state.weights.parameters + velocity
    return replace(state, weights=Weights(parameters, target.buffers), velocity=velocity)


def overshoots(validation: ValidationSet, carried: Weights, plain: Weights) -> bool:
    far, near = _mean_losses(validation, [carried, plain]).tolist()
    return not far <= near + MARGIN * abs(near)


class KeepFinite(Step):
    """Undo a round whose result has overflowed."""

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if finite(state.weights.parameters, state.weights.buffers):
            return StepResult(state, updates)
        undone = replace(round.start, reputations=state.reputations)
        return without(undone, updates, dict.fromkeys(updates, "the round's result is not finite"))


class RunningAverage(Step):
    """Average the models, with most weight on the last fifth of the rounds so far (Shamir and Zhang 2013)."""

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        share, before = (RECENCY + 1) / (round.id.server + RECENCY), state.average or round.start.weights
        average = Weights(before.parameters.lerp(state.weights.parameters, share), state.weights.buffers)
        return StepResult(replace(state, average=average), updates)


class KeepBest(Step):
    """Early stopping: the run's model stays that of an earlier round while that has the lower loss on the held rows.

    Not for classes, whose loss rises with the model's confidence while its accuracy still grows.
    """

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if round.model.spec.classes or round.id.server == 1:
            return StepResult(state, updates)
        latest, earlier = state.average or state.weights, state.chosen or round.start.average or round.start.weights
        best = best_of(round.quick, [latest, earlier])
        return StepResult(replace(state, chosen=None if best is latest else best), updates)

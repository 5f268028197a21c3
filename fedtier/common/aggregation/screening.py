"""Which updates to believe, when most may be bad. Held rows decide; no majority does."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch

from fedtier.common.aggregation.evidence import Evidence, UpdateEvaluator, evaluator_for
from fedtier.common.aggregation.reputation import Reputations, Scale
from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.aggregation.steps import Measurements, Round, State, Step, StepResult, Updates
from fedtier.common.compression.update import Update, difference
from fedtier.common.config.settings import DEFAULT_STEPS
from fedtier.common.runtime.seeds import derive, generator
from fedtier.common.task.examples import Rows
from fedtier.common.task.sampling import batches_by_steps
from fedtier.common.training.job import job_under
from fedtier.common.training.trainer import train

MOST_HARM = 0.15  # of the loss of a model that guesses
LEAST_EFFECT = 0.01  # of the reference update's
LEAST_YIELD = 0.12  # effect per length, of the reference update's
MOST_PULL = 0.7  # in the outputs: it doubles a class's odds
PULL_PER_EFFECT = 0.4  # long training changes everything by more
LONGEST = 2.0  # times the reference update's length
REFERENCE_FADING = 0.95  # a round on which the held rows happen to be easy must not bring learning to a halt
FULL_EFFECT = 0.25  # of the reference update's; a weaker update counts for less, so it cannot water the others down
ALIKE = 0.995  # cosine above which updates share one vote
COPIED = 0.9999  # and above which, at the same length, that vote shrinks with their number
SCALE_GROWTH = 1.5  # of the round's number, at which a new reference is due: the scale settles as the model does
SCALE_ROUNDS = 8  # after which one is due in any case
MOST_REFERENCE_STEPS = 200
BLOCK = 512  # updates compared with each other

# A sender's reputation is the sum of its agreements, each within ±MOST_EVIDENCE and with the benefit of the doubt.
MOST_EVIDENCE = 4.0
DOUBT = 0.25
CHANCE = 2.0  # standard errors of disagreement that do not count against a sender with a good reputation
TRUSTED = 2.0  # reputation from which
TRUSTED_CHANCE = 3.5  # so many do not: near its best, a model gains nothing by some honest devices
MOST_REPUTATION = 12.0
LEAST_REPUTATION = -2.5


class Screen(Step):
    """Reject the updates that the held rows find fault with. Clip the others, and set their shares of the mean."""

    needs_single_updates = True

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        if not updates:
            return StepResult(state, updates)
        evaluator = evaluator_for(round.validation)
        reputations = msgspec.structs.replace(state.reputations, reputation=dict(state.reputations.reputation))
        if due(reputations.scale, round.id.server):
            reference = reference_update(round, round.validation.rows)
            reputations.scale = scale_of(evaluator, reference, round.id.server)
        passed = screen(evaluator, {name: one.update for name, one in updates.items()}, reputations)
        kept = {
            name: replace(updates[name], update=update, share=updates[name].share * passed.shares[name])
            for name, update in passed.updates.items()
        }
        return StepResult(replace(state, reputations=reputations), kept, Measurements(passed.reasons))


def reference_update(round: Round, rows: Rows) -> Update:
    """What a device would send if these were its rows."""
    client, base = round.settings.client, round.start.weights
    keys = (round.settings.seed, "reference", *round.id, round.aggregator)
    steps = min(client.steps or DEFAULT_STEPS, MOST_REFERENCE_STEPS)
    batches = batches_by_steps(len(rows), client.batch, steps, generator(*keys))
    job = job_under(client, round.model, base, rows, batches, derive(*keys), round.lr_factor)
    return difference(train([job])[0].weights, base)


@dataclass(frozen=True)
class Screened:
    updates: dict[str, Update]  # those that pass, clipped
    shares: dict[str, float]  # of the mean
    reasons: dict[str, str]  # for the others


def fault(found: Evidence, reference: Scale) -> str:
    """What is wrong with this one update, if anything."""
    if not math.isfinite(found.length + found.effect + found.agreement + found.harm):
        return "its loss is not finite"
    if found.harm > MOST_HARM:
        return "it harms the model"
    if found.effect <= LEAST_EFFECT * reference.effect:
        return "it changes nothing"
    if found.effect * reference.length < LEAST_YIELD * reference.effect * found.length:
        return "it is noise"
    if found.pull > max(MOST_PULL, PULL_PER_EFFECT * found.effect):
        return "it plants a trigger"
    return ""


def reputation_after(reputation: float, found: Evidence) -> float:
    """One round says little once the model is good, but a sender's evidence adds up. The bounds let it change."""
    if not math.isfinite(found.agreement):
        return reputation
    evidence = min(MOST_EVIDENCE, max(-MOST_EVIDENCE, found.agreement))
    # The same rows judge every round, so what chance makes of a sender would add up like guilt.
    chance = TRUSTED_CHANCE if reputation >= TRUSTED else CHANCE if reputation >= LEAST_REPUTATION else 0.0
    evidence = 0.0 if -chance < evidence < 0 else evidence + DOUBT
    if found.harm > MOST_HARM:
        evidence = min(evidence, 0.0)
    return min(MOST_REPUTATION, max(-MOST_REPUTATION, reputation + evidence))


@functools.lru_cache(maxsize=2)
def _axis(size: int) -> torch.Tensor:
    return torch.from_numpy(generator("votes").standard_normal(size, np.float32))


def votes(found: Sequence[Evidence]) -> list[float]:
    """Updates that do the same to the outputs share one vote: colluders send copies, and honest devices do not."""
    directions = torch.stack([evidence.direction for evidence in found])
    lengths, crowds = torch.tensor([evidence.length for evidence in found]), torch.ones(len(found))
    axis = _axis(directions.shape[1])
    # Sorted along one axis, copies are neighbours, so the cost stays linear.
    for block in torch.split((directions @ axis).argsort(stable=True), BLOCK):
        cosines = (directions[block] @ directions[block].T).fill_diagonal_(1.0)
        copies = (cosines > COPIED) & torch.isclose(lengths[block, None], lengths[block], rtol=1 - COPIED)
        crowds[block] = ((cosines > ALIKE).sum(1) * copies.sum(1)).float()
    return crowds.reciprocal().tolist()


def due(scale: Scale, server_round: int) -> bool:
    """Whether to train a new reference update."""
    stale = server_round >= min(SCALE_GROWTH * scale.round, scale.round + SCALE_ROUNDS) or server_round < scale.round
    return stale or not math.isfinite(scale.length + scale.effect)


def scale_of(evaluator: UpdateEvaluator, reference: Update, server_round: int) -> Scale:
    """`reference` was trained on the held rows."""
    (found,), moved = evaluator.examine([reference]), reference.buffers - evaluator.validation.base.buffers
    buffers = (float(moved[slot.span].norm().nan_to_num(0, 0)) for slot in evaluator.validation.model.layout.buffers)
    return Scale(found.length, found.effect, tuple(buffers), server_round)


def with_bounded_buffers(update: Update, validation: ValidationSet, scale: Scale) -> Update:
    """Statistics may move a few times their own size in a round. A huge variance would silence the whole model."""
    if not scale.buffers:
        return update
    buffers, base = update.buffers.clone(), validation.base.buffers
    for slot, usual in zip(validation.model.layout.buffers, scale.buffers, strict=True):
        span = slot.span
        most = LONGEST * (float(base[span].norm()) + usual)
        if slot.dtype.is_floating_point and (moved := float((buffers[span] - base[span]).norm())) > most > 0:
            buffers[span] = base[span].lerp(buffers[span], most / moved)
    return Update(update.values, update.positions, buffers)


def screen(evaluator: UpdateEvaluator, updates: Mapping[str, Update], reputations: Reputations) -> Screened:
    """`reputations` gives the scale, and is brought up to date."""
    scale = reputations.scale
    updates = {name: with_bounded_buffers(update, evaluator.validation, scale) for name, update in updates.items()}
    evidence = evaluator.examine(list(updates.values()))
    if math.isfinite(scale.length):
        reputations.length = max(scale.length, REFERENCE_FADING * reputations.length)
    passed, reasons = {}, {}
    for name, found in zip(updates, evidence, strict=True):
        reputation = reputations.reputation[name] = reputation_after(reputations.reputation.get(name, 0.0), found)
        if reason := fault(found, scale) or (
            "its updates point the wrong way" if reputation < LEAST_REPUTATION else ""
        ):
            reasons[name] = reason
        else:
            passed[name] = found
    if not passed:
        return Screened({}, {}, reasons)

    # With no reference to go by yet, the most modest update stands in for it.
    longest = LONGEST * (reputations.length or min(found.length for found in passed.values()))
    clips = {name: min(1.0, longest / found.length) if found.length else 1.0 for name, found in passed.items()}
    effects = {name: clips[name] * found.effect for name, found in passed.items()}
    full = min(FULL_EFFECT * scale.effect, max(effects.values()) / 2)
    kept, shares = {}, {}
    for name, vote in zip(passed, votes(list(passed.values())), strict=True):
        presence = min(1.0, effects[name] / full) if full > 0 and effects[name] else 1.0
        kept[name], shares[name] = updates[name].scaled(clips[name] / presence), vote * presence
    return Screened(kept, shares, reasons)

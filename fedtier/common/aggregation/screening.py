"""Screening decides which updates to accept: on the held rows or, where there are none, by the majority."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from fedtier.common.aggregation.evidence import Evidence, UpdateEvaluator, evaluator_for
from fedtier.common.aggregation.majority import screen_by_majority
from fedtier.common.aggregation.reputation import STEEPNESS, Reputations, Scale, has_helped, in_good_standing
from fedtier.common.aggregation.screened import NO_EFFECT, NOT_FINITE, WRONG_WAY, Screened, with_bounded_buffers
from fedtier.common.aggregation.steps import Measurements, Round, State, Step, StepResult, Updates
from fedtier.common.aggregation.thresholds import CHANCE, LATITUDE
from fedtier.common.aggregation.votes import crowds, sketch
from fedtier.common.compression.update import Update, difference
from fedtier.common.config.settings import DEFAULT_STEPS
from fedtier.common.task.examples import Rows
from fedtier.common.training.job import whitening_under
from fedtier.common.training.trainer import train

NEGLIGIBLE = 0.15  # of the reference update's effect, or of its yield
DOUBT = 0.5  # in standard errors: what an ordinary update gains on its agreement, and one of noise loses
MOST_YIELD = 1.5  # above which a sender loses trust, as with colluders who push in one direction
SCALE_ROUNDS = 8  # after which a new reference update is due in any case
MOST_REFERENCE_STEPS = 200
CREDIT = 0.2  # standard errors of disagreement on the quick sample that each point of reputation excuses
CLEAR = 1.0  # standard errors of agreement there that excuse a large effect


@dataclass(frozen=True)
class Screen(Step):
    """Reject the updates that do harm. Bound those that are merely odd, and set each one's share of the mean."""

    weighed: bool = True  # whether the step that combines the updates goes by their shares

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        reputations, passed = state.reputations.copy(), Screened({}, {}, {})
        for name in round.faulty:
            reputations.note_failure(name)
        if each := {name: one.update for name, one in updates.items()}:
            if len(round.held):
                passed = screen(_evaluator(round, reputations), each, reputations, self.weighed, _closer(round))
            else:
                passed = screen_by_majority(round.model, round.start.weights, each, reputations)
        kept = {
            name: replace(updates[name], update=update, share=updates[name].share * passed.shares[name])
            for name, update in passed.updates.items()
        }
        return StepResult(replace(state, reputations=reputations), kept, Measurements(passed.reasons))


def _evaluator(round: Round, reputations: Reputations) -> UpdateEvaluator:
    """Make the round's evaluator, and bring the scale in `reputations` up to date."""
    evaluator = evaluator_for(round.quick, _decay(round))
    if due(reputations.scale, round.id.server):
        reputations.rescale(scale_of(evaluator, reference_update(round, round.validation.rows), round.id.server))
    return evaluator


def _closer(round: Round) -> Callable[[], UpdateEvaluator] | None:
    """Making an evaluator takes a pass over its rows, so this one is made only in a round that has doubts."""
    return None if round.quick is round.validation else lambda: evaluator_for(round.validation, _decay(round))


def _decay(round: Round) -> float:
    client = round.settings.client
    return (client.decay or 0.0) if client.optimizer == "sgd" else 0.0


def reference_update(round: Round, rows: Rows) -> Update:
    """What a device would send if these were its rows."""
    client, base = round.settings.client, round.start.weights
    steps = round.settings.server.reference_steps or min(client.steps or DEFAULT_STEPS, MOST_REFERENCE_STEPS)
    job = round.job_on(rows, base, steps, "reference")
    job = replace(job, whitening=whitening_under(client, round.model, base, rows))
    return difference(train([job])[0].weights, base)


def yield_of(found: Evidence, reference: Scale) -> float:
    """An update's effect per unit of length, relative to the reference update's. Noise has a low yield."""
    usual = reference.effect * found.length
    return found.effect * reference.length / usual if usual > 0 else 1.0


def fault(found: Evidence, reference: Scale, reputation: float) -> str:
    """Why this update is rejected, if it is."""
    if not math.isfinite(found.length + found.effect + found.agreement + found.harm):
        return NOT_FINITE
    if found.harm > 1:
        return "it harms the model"
    if not found.effect and reputation <= 0:  # a sender that has done useful work may have converged
        return NO_EFFECT
    if yield_of(found, reference) < NEGLIGIBLE and reputation < 0:
        return "it is noise"
    return "" if in_good_standing(reputation) else WRONG_WAY


def evidence_of(found: Evidence, reference: Scale, reputation: float) -> float:
    """What the update adds to its sender's reputation."""
    agreement, relative = found.agreement, yield_of(found, reference)
    if not math.isfinite(agreement) or not found.effect:
        return 0.0
    if found.harm > 1:
        return -CHANCE
    if relative < NEGLIGIBLE:
        return min(agreement, CHANCE) - DOUBT
    if found.harm > 0 and found.effect > LATITUDE * reference.effect:  # as with wrong labels
        return agreement
    # The same rows judge every round, so a sender's chance agreement with them would add up. It is discounted.
    noisy = relative < 1 / LATITUDE
    if in_good_standing(reputation) and (agreement < 0 or noisy):
        agreement = math.copysign(max(0.0, abs(agreement) - CHANCE), agreement)
    return agreement if noisy else agreement + DOUBT


def in_doubt(found: Evidence, reference: Scale, reputation: float, wary: bool) -> bool:
    """Whether more rows might count against this update. A few show its effect well, but hardly its agreement.

    A parent is `wary` while it rejects any sender, since others of that kind may have passed by chance.
    """
    large = found.effect > LATITUDE * reference.effect and found.agreement < CLEAR
    return large or found.harm > 1 or found.agreement + CREDIT * reputation < (DOUBT if wary else -DOUBT)


def _doubted(examined: Mapping[str, Evidence], reputations: Reputations) -> list[str]:
    known = reputations.reputation
    wary = not all(map(in_good_standing, known.values()))
    return [name for name, found in examined.items() if in_doubt(found, reputations.scale, known.get(name, 0.0), wary)]


def due(scale: Scale, server_round: int) -> bool:
    """Whether to train a new reference update: when the rounds have doubled, as the scale settles with the model."""
    stale = not scale.round <= server_round < scale.round + min(scale.round, SCALE_ROUNDS)
    return stale or not math.isfinite(scale.length + scale.effect)


def scale_of(evaluator: UpdateEvaluator, reference: Update, server_round: int) -> Scale:
    """`reference` was trained on the held rows."""
    (found,), moved = evaluator.examine([reference]), reference.buffers - evaluator.validation.base.buffers
    buffers = (float(moved[slot.span].norm().nan_to_num(0, 0)) for slot in evaluator.validation.model.layout.buffers)
    return Scale(found.length, found.effect, tuple(buffers), server_round)


def screen(
    evaluator: UpdateEvaluator,
    updates: Mapping[str, Update],
    reputations: Reputations,
    weighed: bool = True,
    closer: Callable[[], UpdateEvaluator] | None = None,
) -> Screened:
    """`reputations` gives the scale, and is brought up to date. An update is judged as it would be used: clipped.

    `closer` gives an evaluator with more rows, which has the last word on the agreement and harm of doubtful updates.
    """
    scale = reputations.scale
    lengths = {name: float(torch.linalg.vector_norm(update.values)) for name, update in updates.items()}
    # With no reference to go by yet, the most modest update stands in for it.
    longest = LATITUDE * (reputations.length or min(filter(None, lengths.values()), default=0.0))
    clips = {name: longest / length if longest < length < math.inf else 1.0 for name, length in lengths.items()}
    model, base = evaluator.validation.model, evaluator.validation.base
    updates = {n: with_bounded_buffers(u, model, base, scale.buffers).scaled(clips[n]) for n, u in updates.items()}
    examined = dict(zip(updates, evaluator.examine(list(updates.values())), strict=True))
    if closer and (doubted := _doubted(examined, reputations)):
        for name, again in zip(doubted, closer().examine([updates[name] for name in doubted]), strict=True):
            examined[name] = replace(examined[name], agreement=again.agreement, harm=again.harm)
    passed, reasons = {}, {}
    for name, found in examined.items():
        reputation = reputations.add(name, evidence_of(found, scale, reputations.reputation.get(name, 0.0)))
        if reason := fault(found, scale, reputation):
            reasons[name] = reason
            reputations.note_rejection(name)
        else:
            passed[name] = found
    if not passed:
        return Screened({}, {}, reasons)

    # A weak update is lengthened as far as its share is cut. Where shares are ignored, that would undo its clipping.
    full = min(NEGLIGIBLE * scale.effect, max(f.effect for f in passed.values()) / LATITUDE) if weighed else 0.0
    strongest = scale.effect * longest / scale.length if scale.length > 0 else math.inf
    kept, shares = {}, {}
    sketches = [sketch(updates[name], len(base.parameters)) for name in passed]
    for (name, found), alike in zip(passed.items(), crowds(list(passed.values()), sketches), strict=True):
        presence = min(1.0, max(1e-3, found.effect / full)) if full > 0 else 1.0  # never 0, so that there is a mean
        clip = strongest / found.effect if found.effect > strongest > 0 else 1.0
        relative = yield_of(found, scale) or 1.0
        # A site with unusual rows has little effect on the held rows. Only its reputation tells it from noise.
        # Noise pushes in no one direction, so the share falls only in proportion, and the site can still be learnt.
        clarity = 1.0 if has_helped(reputations.reputation[name]) else (LATITUDE * relative) ** (1 / STEEPNESS)
        colluding = 1 if found.agreement > CHANCE else alike
        ordinary = min(1.0, clarity, MOST_YIELD / relative) * clip / colluding
        kept[name] = updates[name].scaled(clip / presence)
        shares[name] = reputations.share_after(name, ordinary) * presence / alike
    return Screened(kept, shares, reasons)

import math

import pytest
import torch
from torch import nn

from fedtier.common.aggregation import scoring, votes
from fedtier.common.aggregation import screening as rule
from fedtier.common.aggregation.evidence import Evidence, evaluator_for
from fedtier.common.aggregation.reputation import MOST_REPUTATION, Reputations, Scale
from fedtier.common.aggregation.scoring import validation_set
from fedtier.common.aggregation.screening import due, evidence_of, fault, scale_of, screen
from fedtier.common.aggregation.thresholds import CHANCE, LATITUDE
from fedtier.common.compression.update import Update, Weights, mean
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec

NOTHING = torch.zeros(0, dtype=torch.float64)
BASE = Weights(torch.zeros(4), NOTHING)


def evidence(length=1.0, effect=1.0, agreement=0.0, harm=0.0, direction=(1.0,)):
    return Evidence(length, effect, agreement, harm, nn.functional.normalize(torch.tensor(direction), dim=0))


def update(*values):
    return Update(torch.tensor(values, dtype=torch.float32), None, NOTHING)


def screened(updates, reference=(1, 0, 0, 0), record=None):
    """For w·x from w = 0, where y = x₀ + x₁ + x₂. Those three are ±1 and independent, and x₃ is always 0."""
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3).repeat(8, 1)
    rows = Examples(nn.functional.pad(signs, (0, 1)), signs.sum(1))
    evaluator = evaluator_for(validation_set(Model(nn.Linear(4, 1, bias=False), TaskSpec((4,), ())), BASE, rows))
    record = record or Reputations()
    record.rescale(scale_of(evaluator, update(*reference), 1))
    return screen(evaluator, {k: update(*v) for k, v in updates.items()}, record)


def step(result):
    return mean(BASE, list(result.updates.values()), list(result.shares.values())).values.tolist()


@pytest.mark.parametrize(
    ("inside", "outside", "reason"),
    [
        ({}, {"harm": math.nan}, "its loss is not finite"),
        ({}, {"effect": math.inf}, "its loss is not finite"),
        ({"harm": 1.0}, {"harm": 1.01}, "it harms the model"),
        ({"length": 1e-6, "effect": 1e-6}, {"length": 0.0, "effect": 0.0}, "it changes nothing"),
        ({"length": 0.49 / rule.NEGLIGIBLE}, {"length": 0.51 / rule.NEGLIGIBLE}, "it is noise"),
    ],
)
def test_each_fault_begins_at_its_threshold(inside, outside, reason):
    reference = evidence(length=2.0, effect=4.0)
    assert [fault(evidence(**found), reference, -1.0) for found in (inside, outside)] == ["", reason]


@pytest.mark.parametrize(
    ("before", "found", "after"),
    [
        (1.0, {"agreement": 0.5}, 1.5 + rule.DOUBT),
        (1.0, {"agreement": -0.9 * CHANCE}, 1.0 + rule.DOUBT),
        (1.0, {"agreement": -CHANCE - 2}, 1.0 - 2 + rule.DOUBT),
        (0.0, {"agreement": -2.0, "harm": 0.5}, rule.DOUBT),
        (5.0, {"agreement": -2.0, "harm": 0.5, "effect": 1.1 * LATITUDE}, 3.0),
        (1.0, {"agreement": -0.5, "length": 100.0}, 0.5 - rule.DOUBT),
        (1.0, {"agreement": 0.9 * CHANCE, "length": 1.1 * LATITUDE}, 1.0),
        (0.0, {"length": 0.0, "effect": 0.0}, 0.0),
        (-CHANCE, {"agreement": -1.0}, -CHANCE - 1 + rule.DOUBT),
        (0.0, {"agreement": 1e3}, CHANCE),
        (0.0, {"agreement": -1e3}, -CHANCE),
        (MOST_REPUTATION, {"agreement": 1.0}, MOST_REPUTATION),
        (-MOST_REPUTATION, {"agreement": -1.0}, -MOST_REPUTATION),
        (1.0, {"agreement": 2.0, "harm": 1e3}, 1.0 - CHANCE),
        (1.0, {"agreement": math.nan}, 1.0),
    ],
)
def test_reputation_adds_bounded_evidence_and_harm_counts_in_full(before, found, after):
    added = evidence_of(evidence(**found), Scale(1.0, 1.0), before)
    assert Reputations({"d": before}).add("d", added) == pytest.approx(after)


def test_useful_updates_must_be_closer_than_others_to_count_as_alike():
    cosine = (votes.ALIKE + votes.ALIKE_IF_USEFUL) / 2
    alike = [(0.0, 1.0, 0.0, 0.0), (0.0, cosine, math.sqrt(1 - cosine**2), 0.0)]
    directions = [(1.0, 0.0, 0.0, 0.0), *alike, *[(0.0, 0.0, 0.0, 1.0)] * 3]
    for agreement, pair in ((0.0, 2), (CHANCE + 1, 1)):
        found = [evidence(direction=d, agreement=agreement) for d in directions]
        assert votes.crowds(found, torch.eye(6)) == [1, pair, pair, 3, 3, 3]


def test_copies_share_one_vote_and_lose_trust_unless_they_clearly_help():
    assert screened({"a": (1, 0, 0, 0), "b": (1, 0, 0, 0)}).shares == {"a": 0.5, "b": 0.5}
    assert screened({"a": (0.5, -0.5, 0, 0), "b": (0.5, -0.5, 0, 0)}).shares == {"a": 0.5**5, "b": 0.5**5}


def test_updates_with_the_same_weights_collude_whatever_their_effect():
    found = [evidence(direction=d) for d in ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))]
    assert votes.crowds(found, torch.tensor([[1.0, 0], [2, 0.1], [0, 1]])) == [2, 2, 1]


def test_a_sketch_keeps_angles_also_of_sparse_updates_with_a_common_offset():
    one, other = torch.randn(2, 100_000, generator=torch.Generator().manual_seed(0)) + 0.3
    places = torch.arange(0, 100_000, 4)
    updates = [Update(one, None, NOTHING), Update(other, None, NOTHING), Update(one[places], places, NOTHING)]
    first, second, part = (nn.functional.normalize(votes.sketch(u, 100_000), dim=0) for u in updates)
    assert float(first @ second) == pytest.approx(0.09 / 1.09, abs=0.07)
    assert float(first @ part) == pytest.approx(0.5, abs=0.07)


def test_trust_falls_at_once_and_returns_slowly():
    record = Reputations()
    assert [record.share_after("d", ordinary) for ordinary in (1.0, 0.4, 1.0)] == pytest.approx([1, 0.4**4, 0.5**4])


def test_failures_count_against_a_sender_unless_it_has_clearly_helped():
    record = Reputations({"proven": CHANCE})
    record.note_failure("proven"), record.note_failure("new")
    assert record.reputation == {"proven": CHANCE, "new": -CHANCE}
    assert record.trust == {"proven": 0.5, "new": 0.5}


def test_a_sender_that_has_converged_is_not_at_fault_and_waters_nothing_down():
    result = screened({"done": (0, 0, 0, 0), "busy": (0, 1, 0, 0)}, record=Reputations({"done": 5.0}))
    assert result.reasons == {}
    assert step(result) == pytest.approx([0, 1, 0, 0], abs=0.01)


def test_useful_work_under_noise_is_kept_and_counts_for_less():
    result = screened({"clear": (1, 0, 0, 0), "noisy": (0, 0.2, 0, 1.9)})
    assert result.reasons == {}
    assert result.shares["noisy"] == pytest.approx(2 * 0.2 / math.hypot(0.2, 1.9) * result.shares["clear"])


def test_an_update_that_is_only_too_long_is_judged_as_clipped():
    assert step(screened({"eager": (30, 30, 30, 0)}, (0.5, 0, 0, 0))) == pytest.approx([3**-0.5] * 3 + [0])


def test_a_lone_honest_update_is_kept_among_any_number_of_bad_ones():
    bad = {
        "reversed": ((-2, -2, -2, 0), "it harms the model"),
        "stalled": ((0, 0, 0, 0), "it changes nothing"),
        "noisy": ((0.5, -0.5, 0, 500), "it is noise"),
        "overflowing": ((3e38, 3e38, 3e38, 0), "its loss is not finite"),
        "sly": ((-0.01, -0.01, -0.01, 0), "its updates point the wrong way"),
    }
    result = screened({"honest": (0, 1, 0, 0)} | {name: values for name, (values, _) in bad.items()}, (0.6, 0, 0, 0))
    assert result.reasons == {name: reason for name, (_, reason) in bad.items()}
    assert result.shares == {"honest": 1}


def test_a_long_update_is_clipped_by_the_longest_of_the_recent_references():
    record, updates = Reputations(), {"long": (0, 1, 0, 0)}
    assert step(screened(updates, (0.1, 0, 0, 0), record)) == pytest.approx([0, 0.1 * LATITUDE, 0, 0])
    faded = 0.1  # twice the last length, which has halved
    assert step(screened(updates, (0.001, 0, 0, 0), record)) == pytest.approx([0, faded, 0, 0])


def test_a_weak_update_adds_its_part_without_a_whole_vote():
    weak = rule.NEGLIGIBLE / 4
    assert step(screened({"strong": (1, 0, 0, 0), "weak": (0, weak, 0, 0)})) == pytest.approx([0.8, 0.8 * weak, 0, 0])


def test_a_repaired_sender_is_let_back_in_however_long_it_was_broken():
    record = Reputations()
    for _ in range(50):
        assert screened({"sensor": (-1, -1, -1, 0)}, record=record).reasons
    needed = round(MOST_REPUTATION / CHANCE)
    reasons = [screened({"sensor": (1, 1, 1, 0)}, record=record).reasons for _ in range(needed)]
    assert reasons == [{"sensor": "its updates point the wrong way"}] * (needed - 1) + [{}]


def test_a_good_record_outweighs_one_unlucky_round_but_excuses_no_harm():
    record = Reputations({"unlucky": MOST_REPUTATION, "turned": MOST_REPUTATION})
    result = screened({"unlucky": (-0.05, 0, 0, 0), "turned": (-2, -2, -2, 0)}, record=record)
    assert result.reasons == {"turned": "it harms the model"}


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0])
def test_a_useless_reference_in_the_first_round_does_not_erase_an_update_that_is_called_kept(value):
    result = screened({"honest": (0, 1, 0, 0), "reversed": (-2, -2, -2, 0)}, (value, 0, 0, 0))
    assert "reversed" in result.reasons
    assert all(kept.values.any() for kept in result.updates.values())


def test_after_a_reference_that_is_not_finite_the_last_length_still_clips():
    record = Reputations(length=0.1)
    assert step(screened({"long": (0, 1, 0, 0)}, (math.nan, 0, 0, 0), record))[1] == pytest.approx(0.1 * LATITUDE)


def test_near_copies_are_found_in_a_fleet_of_several_blocks(monkeypatch):
    monkeypatch.setattr(votes, "BLOCK", 16)
    rng, spec = torch.Generator().manual_seed(0), TaskSpec((20,), tuple("abcd"))
    model = Model(nn.Linear(20, 4), spec)
    base = Weights(torch.zeros(84), NOTHING)
    evaluator = evaluator_for(
        validation_set(model, base, Examples(torch.randn(40, 20, generator=rng), torch.arange(40) % 4))
    )
    values = torch.randn(128, 84, generator=rng)
    values[:8] = values[0] + 1e-4 * values[:8]
    counts = votes.crowds(evaluator.examine([Update(row, None, NOTHING) for row in values]), values)
    assert counts[8:] == [1] * 120
    assert sum(1 / alike for alike in counts[:8]) <= 2.001  # the edge of a block may part them once


def test_each_update_costs_one_pass_over_the_held_rows(monkeypatch):
    passes, outputs = [], scoring.outputs_of_each
    monkeypatch.setattr(scoring, "outputs_of_each", lambda m, some, x: passes.extend(some) or outputs(m, some, x))
    screened({str(n): (1, n / 30, 0, 0) for n in range(30)})
    assert len(passes) == 30 + 2  # and one each for the model as it stands and for the reference


def test_a_reference_is_trained_at_first_in_every_round_then_ever_more_rarely():
    scale, rounds = Scale(), []
    for number in range(1, 41):
        if due(scale, number):
            scale = Scale(1.0, 1.0, (), number)
            rounds.append(number)
            assert not due(scale, number)  # not again in the next edge round
    assert rounds == [1, 2, 4, 8, 16, 24, 32, 40]
    assert due(Scale(math.inf, 1.0, (), 40), 40)


def test_weight_decay_is_no_disagreement():
    # At w = 1 the rows fit but for noise. Shrinking w raises their loss a little, and lowers the penalty by more.
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(200, 1, generator=rng)
    rows = Examples(x, 1.05 * x[:, 0] + 0.01 * torch.randn(200, generator=rng))
    held = validation_set(Model(nn.Linear(1, 1, bias=False), TaskSpec((1,), ())), Weights(torch.ones(1), NOTHING), rows)
    without, with_decay = (evaluator_for(held, decay).examine([update(-0.01)])[0].agreement for decay in (0.0, 0.2))
    assert without < -CHANCE and with_decay > CHANCE


class Told:
    """An evaluator that finds what it is told of each update, which it knows by its first value."""

    def __init__(self, found):
        rows = Examples(torch.zeros(1, 4), torch.zeros(1))
        self.validation = validation_set(Model(nn.Linear(4, 1, bias=False), TaskSpec((4,), ())), BASE, rows)
        self.found, self.asked = found, []

    def examine(self, updates):
        self.asked += (numbers := [int(one.values[0]) for one in updates])
        return [evidence(**self.found[number]) for number in numbers]


@pytest.mark.parametrize(("others", "doubted"), [({}, [1, 3, 4]), ({"absent": -CHANCE}, [0, 1, 3, 4])])
def test_more_rows_judge_only_the_updates_that_a_quick_sample_leaves_in_doubt(others, doubted):
    quick = Told([{}, {"agreement": -1.0}, {"agreement": -1.0}, {"effect": 3.0}, {"agreement": 2.0, "harm": 2.0}])
    closer = Told([{}, {"agreement": -9.0}, {}, {"harm": 2.0}, {}])
    record = Reputations({"2": 10.0, **others}, 10.0, Scale(1.0, 1.0))
    result = screen(quick, {str(n): update(n, 1, 0, 0) for n in range(5)}, record, closer=lambda: closer)
    assert closer.asked == doubted
    assert result.reasons == {"1": "its updates point the wrong way", "3": "it harms the model"}

import math

import pytest
import torch
from torch import nn

import fedtier
from fedtier.common.aggregation.majority import ByMajority, evened
from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.compression.update import Update, Weights
from fedtier.common.errors import InputError
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec

NOTHING = torch.zeros(0, dtype=torch.float64)
DIGITS = {"data.source": "digits", "data.public": 0, "topology.devices": 10, "topology.edges": 0, "server.rounds": 10}


def agreements(*values):
    updates = [Update(torch.tensor(v, dtype=torch.float32), None, NOTHING) for v in values]
    model = Model(nn.Linear(2, 1, bias=False), TaskSpec((2,), ()))
    nothing = ValidationSet(model, Weights(torch.zeros(2), NOTHING), Examples(torch.zeros(0, 2), torch.zeros(0)))
    return [found.agreement for found in ByMajority(nothing, updates, [True] * len(updates)).examine(updates)]


def test_pulling_against_the_others_counts_and_pulling_with_nobody_does_not():
    # The eight have a mean cosine of 6/9 with the others, and the flipped one of −8/9. The spread is its floor, 0.01.
    flipped = -14 / 9 / 0.01 - math.log(4) / 0.2  # and it is four times as long
    assert agreements(*[(1, 0)] * 8, (-4, 0), (0, 1)) == pytest.approx([0] * 8 + [flipped, 0], abs=0.01)


def test_of_two_that_disagree_neither_is_at_fault():
    assert agreements((1, 0), (-1, 0)) == [0, 0]


def test_a_dense_update_among_sparse_ones_keeps_only_as_many_entries():
    sparse, dense = Update(torch.ones(2), torch.tensor([0, 1]), NOTHING), torch.tensor([1.0, -5, 2, 4, 3])
    kept = evened({"a": sparse, "b": sparse, "c": Update(dense, None, NOTHING)})
    assert kept["a"] is sparse
    assert (kept["c"].positions.tolist(), kept["c"].values.tolist()) == ([1, 3], [-5, 4])


def test_default_trains_without_public_rows_and_names_flipped_signs(tmp_path):
    attack = {"attack.kind": "sign", "attack.fraction": 0.3}
    summary = fedtier.simulate(settings=DIGITS | attack, out=tmp_path, progress=False).summary
    assert summary["metrics"]["accuracy"] > 0.93
    assert summary["suspects"] == summary["attackers"]


def test_what_needs_public_rows_is_refused_if_the_user_asks_for_it(tmp_path):
    with pytest.raises(InputError, match=r"edge\.steps need public rows"):
        fedtier.simulate(settings=DIGITS | {"edge.steps": 3}, out=tmp_path, progress=False)

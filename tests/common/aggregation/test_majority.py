import pytest
import torch
from torch import nn

import fedtier
from benchmarks.scenarios import faulty_labels, inverted_minority
from fedtier.common.aggregation import majority
from fedtier.common.aggregation.majority import evened, median_cosines, screen_by_majority
from fedtier.common.aggregation.reputation import Reputations
from fedtier.common.compression.update import Update
from fedtier.common.config.loading import load_settings
from fedtier.common.errors import InputError
from fedtier.common.model.model import Model
from fedtier.common.task.spec import TaskSpec
from fedtier.server.origin import Origin
from fedtier.simulation.api import run
from fedtier.simulation.run import load, prepare
from tests.builders import blobs, network

NOTHING = torch.zeros(0, dtype=torch.float64)
DIGITS = {"data.source": "digits", "data.public": 0, "topology.devices": 10, "topology.edges": 0, "server.rounds": 10}
MODEL = Model(nn.Linear(3, 1, bias=False), TaskSpec((3,), ()))
AGREED = [(2, 0, 0)] * 8


def updates_of(values):
    return {f"{i}": Update(torch.tensor(v, dtype=torch.float32), None, NOTHING) for i, v in enumerate(values)}


def rounds_of(*rounds):
    reputations = Reputations()
    return [screen_by_majority(MODEL, MODEL.initial, updates_of(values), reputations) for values in rounds]


@pytest.mark.parametrize("at_once", [3, 1000])
def test_an_update_is_compared_with_the_median_of_the_other_peers(at_once, monkeypatch):
    monkeypatch.setattr(majority, "MOST_VALUES", at_once)
    updates = updates_of([(1, 0, 0), (3, 4, 0), (0, 1, 0), (-1, 0, 0)])
    updates["2"] = Update(torch.tensor([7.0]), torch.tensor([1]), NOTHING)
    found = median_cosines(["0", "1", "2"], updates, torch.zeros(3))
    assert found == pytest.approx({"0": 0.3, "1": 0.7, "2": 0.4, "3": -0.6})


def test_an_opposed_update_is_clipped_to_the_median_and_one_that_is_only_unusual_to_twice_that():
    (passed,) = rounds_of([*AGREED, (-3, 0, 0), (0, 8, 0)])
    assert passed.updates["8"].values.tolist() == [-2, 0, 0]
    assert passed.updates["9"].values.tolist() == [0, 4, 0]


def test_lasting_opposition_is_rejected_in_the_sixth_round_and_a_very_long_update_sooner():
    rounds = rounds_of(*[[*AGREED, (-2, 0, 0), (-12, 0, 7)]] * 6)
    assert [sorted(passed.reasons) for passed in rounds] == [[], *[["9"]] * 4, ["8", "9"]]


def test_a_rejected_sender_returns_only_once_its_updates_are_ordinary():
    rounds = rounds_of(*[[*AGREED, (-2, 0, 0)]] * 6, *[[*AGREED, (0, 9, 0)]] * 20, *[[*AGREED, (1, 1, 0)]] * 2)
    assert all("8" in passed.reasons for passed in rounds[5:26]) and not rounds[-1].reasons


def test_an_update_that_moves_all_outputs_of_a_classifier_together_loses_its_share():
    model = Model(nn.Linear(1, 2, bias=False), TaskSpec((1,), ("a", "b")))
    passed = screen_by_majority(model, model.initial, updates_of([(1, -1), (-1, 1), (1, 1)]), Reputations())
    assert passed.shares == pytest.approx({"0": 1, "1": 1, "2": (4 * 0.05) ** 4})


def test_of_two_that_disagree_neither_is_at_fault():
    assert rounds_of(*[[(1, 0, 0), (-1, 0, 0)]] * 10)[-1].shares == {"0": 1, "1": 1}


def test_empty_and_overflowing_updates_are_rejected():
    (passed,) = rounds_of([(0, 0, 0), (3e38, 3e38, 0), (1, 0, 0)])
    assert passed.reasons == {"0": "it changes nothing", "1": "its loss is not finite"}


def test_a_dense_update_among_sparse_ones_keeps_only_as_many_entries():
    sparse, dense = Update(torch.ones(2), torch.tensor([0, 1]), NOTHING), torch.tensor([1.0, -5, 2, 4, 3])
    kept = evened({"a": sparse, "b": sparse, "c": Update(dense, None, NOTHING)})
    assert kept["a"] is sparse
    assert (kept["c"].positions.tolist(), kept["c"].values.tolist()) == ([1, 3], [-5, 4])


@pytest.mark.parametrize("attack", [{"attack.kind": "sign"}, {"attack.kind": "alie", "attack.jitter": 1.0}])
def test_default_trains_without_public_rows_and_names_attackers(attack, tmp_path):
    settings = DIGITS | attack | {"attack.fraction": 0.3, "server.rounds": 20}
    summary = fedtier.simulate(settings=settings, out=tmp_path, progress=False).summary
    assert summary["metrics"]["accuracy"] > 0.93
    assert summary["suspects"] == summary["attackers"]


def with_a_minority(scenario, folder):
    settings = load_settings(None, DIGITS | {"topology.devices": 20, "data.dirichlet": 0.3, "server.rounds": 30})
    trial = scenario(load(settings, folder).trial, settings)
    return run(prepare(settings, trial, Origin(settings.model)), folder / "run", "", "local", progress=False).summary


def test_devices_that_run_the_ordinary_code_on_wrong_labels_are_found(tmp_path):
    summary = with_a_minority(faulty_labels, tmp_path)
    assert summary["metrics"]["accuracy"] > 0.92
    rejected = [name for name, node in summary["nodes"].items() if set(node["verdicts"]) != {"kept"}]
    assert len(rejected) > 3 and all(int(name[-1]) < 3 for name in rejected)


def test_an_honest_minority_with_unusual_inputs_is_learnt(tmp_path):
    summary = with_a_minority(inverted_minority, tmp_path)
    assert summary["metrics"]["accuracy"] > 0.84 and not summary["suspects"]


def test_what_needs_public_rows_is_refused_if_the_user_asks_for_it(tmp_path):
    with pytest.raises(InputError, match=r"edge\.steps need public rows"):
        fedtier.simulate(settings=DIGITS | {"edge.steps": 3}, out=tmp_path, progress=False)


@pytest.mark.parametrize("usual", [0.8, 0.9, 0.97])
def test_honest_updates_that_are_alike_by_chance_keep_their_shares_and_copies_do_not(usual):
    model = Model(nn.Linear(40, 1, bias=False), TaskSpec((40,), ()))
    noise = torch.randn(11, 40, generator=torch.Generator().manual_seed(0))
    values = (1 + noise * (1 / usual - 1) ** 0.5).tolist()
    passed = screen_by_majority(model, model.initial, updates_of([*values, values[-1]]), Reputations())
    assert list(passed.shares.values()) == [1] * 10 + [1 / 32] * 2


def test_an_honest_majority_with_similar_rows_outvotes_flipped_signs(tmp_path):
    settings = {"data.public": 0, "topology.devices": 12, "topology.edges": 0, "server.rounds": 6}
    settings |= {"attack.kind": "sign", "attack.fraction": 0.25}
    result = fedtier.simulate(network(), blobs(320, 1), blobs(100, 2), settings=settings, out=tmp_path)
    assert result.metrics["accuracy"] > 0.9


def test_a_model_that_refuses_a_row_of_padding_is_screened():
    class Picky(nn.EmbeddingBag):
        def forward(self, x):
            assert x.any(1).all()
            return super().forward(x)

    model = Model(Picky(2, 2), TaskSpec((1,), ("a", "b"), integers=True))
    passed = screen_by_majority(model, model.initial, updates_of([(0, 0, 1, -1), (0, 0, 2, -1)]), Reputations())
    assert list(passed.updates) == ["0", "1"]

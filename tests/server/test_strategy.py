"""The server over ordinary clients. Unless a test says otherwise, a candidate w has the loss w²."""

import math

import pytest
import torch
from flwr.app import Error, Message
from flwr.serverapp.strategy import FedAvg

import fedtier
from tests.builders import PLAIN, Clients, blobs, network, scalar, sends, serve, shifts, start, targets

EQUAL = {"server.weighting": "equal"}


@pytest.mark.parametrize(("weighting", "end"), [("examples", 7.0), ("equal", 6.0)])
def test_the_mean_is_by_examples_or_equal(weighting, end):
    assert serve([sends(4, 10), sends(8, 30)], {"server.weighting": weighting}, begin=1) == (end, {"kept": 2})


def test_fedavg_equals_flowers_own_on_the_same_updates():
    grid = Clients(shifts(1, 5), shifts(2, 120), shifts(3, 33))
    ours, _ = start(fedtier.ServerStrategy.alone(network(), blobs(12), PLAIN), network(), grid)
    theirs, _ = FedAvg().aggregate_train(1, grid.replies)
    torch.testing.assert_close(ours, theirs.to_torch_state_dict())


@pytest.mark.parametrize(("keep", "end", "kept"), [(1, 1, 1), (2, -0.5, 2), ("half", 1, 3), (99, 2.4, 5)])
def test_the_k_lowest_losses_are_averaged_and_a_k_above_their_number_takes_all(keep, end, kept):
    found, counts = serve([sends(w) for w in (4, -2, 14, 1, -5)], EQUAL | {"server.keep": keep})
    assert found == pytest.approx(end)
    assert (counts["kept"], counts.get("rejected", 0)) == (kept, 5 - kept)


def test_candidates_are_ranked_by_their_loss_not_by_their_size():
    assert serve([sends(1), sends(9)], {"server.keep": 1}, begin=2, target=10)[0] == 9


def test_the_best_prefix_is_found_beyond_a_worse_one():
    # By loss: 1, 2, −3.75, 20. The prefixes average 1, 1.5, −0.25 and 4.8125.
    found, counts = serve([sends(w) for w in (20, 2, -3.75, 1)], EQUAL | {"server.keep": "auto"})
    assert found == pytest.approx(-0.25)
    assert counts == {"kept": 3, "rejected": 1}


def test_the_best_prefix_is_judged_by_the_average_that_is_then_taken():
    # Together they average −0.5 plainly, but −1.97 by examples, which is worse than the first alone.
    clients = [sends(1, 1), sends(-2, 99)]
    assert serve(clients, {"server.keep": "auto", "server.weighting": "examples"})[0] == 1


@pytest.mark.parametrize("keep", [2, "auto"])
def test_a_loss_that_is_not_finite_is_dropped_before_sorting(keep):
    assert serve([sends(1e30), sends(3)], {"server.keep": keep}) == (3, {"kept": 1, "rejected": 1})


@pytest.mark.parametrize(("rounds", "end"), [(1, 1.0), (2, 2.5), (3, 4.25)])
def test_momentum_adds_a_share_of_the_last_step(rounds, end):
    def adds_one(state):
        return {"weight": state["weight"] + 1}, 1

    assert serve([adds_one], {"server.momentum": 0.5}, rounds=rounds)[0] == end  # steps of 1, 1.5 and 1.75


def test_a_round_with_no_usable_update_keeps_the_model_despite_momentum():
    answers = iter([4.0, math.nan])
    assert serve([lambda state: sends(next(answers))(state)], {"server.momentum": 0.5}, rounds=2)[0] == 4


@pytest.mark.parametrize("settings", [{}, {"server.keep": "auto"}, {"server.strategy": "FedAvg"}])
def test_when_every_client_reports_zero_examples_the_model_stays(settings):
    assert serve([sends(4, 0), sends(8, 0)], settings, begin=1) == (1, {"rejected": 2})


def test_a_claimed_count_decides_no_weight_under_default():
    honest, boastful = (
        serve([sends(1), sends(-1.5, claim)], {"preset": "default"}, begin=2)[0] for claim in (1, 10**9)
    )
    assert honest == boastful != 2


@pytest.mark.parametrize(
    ("state", "examples"),
    [
        pytest.param({"weight": torch.tensor([[math.nan]])}, 1, id="nan"),
        pytest.param({"weight": torch.tensor([[math.inf]])}, 1, id="infinite"),
        pytest.param({"weight": torch.ones(1, 2)}, 1, id="shape"),
        pytest.param({"weight": torch.ones(1)}, 1, id="shape that would broadcast"),
        pytest.param({"weight": torch.ones(1, 1, dtype=torch.int64)}, 1, id="type"),
        pytest.param({"other": torch.ones(1, 1)}, 1, id="name"),
        pytest.param({"weight": torch.ones(1, 1)}, -1, id="negative count"),
        pytest.param({"weight": torch.ones(1, 1)}, math.nan, id="nan count"),
    ],
)
def test_a_malformed_update_is_dropped_counted_and_logged_by_name(state, examples, caplog):
    assert serve([sends(4), lambda _: (state, examples), sends(8)]) == (6, {"kept": 2, "malformed": 1})
    assert [r for r in caplog.records if r.name.startswith("fedtier") and "102" in r.getMessage()]


@pytest.mark.parametrize("settings", [{}, {"server.keep": 3}, {"preset": "default"}, {"topology.fraction": 0.5}])
def test_replies_in_another_order_change_no_bit(settings):
    def run(order):
        grid = Clients(*(shifts(seed, 3 + seed) for seed in range(8)), order=order)
        return start(fedtier.ServerStrategy.alone(network(), blobs(48), PLAIN | settings), network(), grid, 2)[0]

    torch.testing.assert_close(run(lambda items: list(items)[::-1]), run(list), rtol=0, atol=0)


def test_alone_returns_the_running_average_and_goes_on_from_the_last_weights():
    # The rounds end at 4 and 8. The second enters the average with a share of 7/8.
    found, _ = serve([lambda state: ({"weight": state["weight"] + 4}, 1)], {"server.averaging": True}, rounds=2)
    assert found == pytest.approx(4 + 7 / 8 * 4)


@pytest.mark.parametrize(
    "setting", [{"server.density": 0.1}, {"data.balance": True}, {"server.deadline": 5.0}], ids=str
)
def test_alone_refuses_a_setting_that_it_could_not_act_on(setting):
    with pytest.raises(fedtier.InputError, match=next(iter(setting))):
        serve([sends(1)], setting)


def test_alone_stops_when_every_client_fails():
    class Failing(Clients):
        def _reply(self, message):
            return Message(Error(1, "out of memory"), reply_to=message)

    with pytest.raises(fedtier.RunError, match=r"all 2 clients failed in round 1.*out of memory"):
        start(fedtier.ServerStrategy.alone(scalar(), targets(0, 40), PLAIN), scalar(), Failing(None, None))


def test_alone_logs_the_reason_for_each_verdict(caplog):
    with caplog.at_level("INFO", "flwr"):
        serve([sends(1), sends(9)], {"server.keep": 1})
    assert "node 102 was 'rejected: others have a lower loss'" in caplog.text

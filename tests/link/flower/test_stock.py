import gc
import math
import typing
from collections import defaultdict, deque

import pytest
from flwr.app import Array, ArrayRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

import fedtier
from fedtier.common.config.settings import StockName
from tests.builders import PLAIN, model_bytes, sends, serve, targets, train_blobs, train_scalar, weight

OPTIONS = {"FedAvgM": {"server_momentum": 0.5}}


@pytest.fixture(autouse=True)
def cheap_collections():
    """Flower's Bulyan collects garbage for every update, which is slow with all of PyTorch to look through."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize(
    ("settings", "end"),
    [
        ({"server.strategy": "FedMedian"}, 2),
        ({"server.strategy": "FedMedian", "topology.edges": 3}, 2),
        ({"edge.strategy": "FedMedian", "topology.edges": 1}, 2),
        ({"server.strategy": "FedAvg", "topology.edges": 3}, 11),
    ],
)
def test_a_stock_strategy_takes_the_place_of_the_mean_on_its_tier(tmp_path, settings, end):
    assert weight(train_scalar(tmp_path, [targets(2), targets(4), targets(60)], settings)) == pytest.approx(end)


def test_options_reach_the_strategy():
    settings = {"server.strategy": "FedTrimmedAvg", "server.options": {"beta": 0.25}}
    assert serve([sends(w) for w in (-50, 2, 4, 900)], settings)[0] == 3


def test_a_malformed_update_never_reaches_the_strategy():
    assert serve([sends(1), sends(math.nan), sends(3)], {"server.strategy": "FedMedian"})[0] == 2


@pytest.mark.parametrize("name", typing.get_args(StockName))
def test_a_strategy_copes_with_a_first_round_that_had_no_usable_update(name):
    def late():
        answers = iter([math.nan, 4.0])
        return lambda state: sends(next(answers))(state)

    settings = {"server.strategy": name, "server.options": OPTIONS.get(name, {})}
    assert serve([late() for _ in range(4)], settings, rounds=2)[0] > 0


@pytest.mark.parametrize("tier", ["server", "edge"])
@pytest.mark.parametrize("name", typing.get_args(StockName))
def test_a_stock_strategy_resumes_bit_for_bit(tmp_path, tier, name):
    settings = PLAIN | {
        "topology.edges": 4 if tier == "server" else 1,
        "edge.rounds": 1 if tier == "server" else 2,
        "edge.steps": 0,
        "server.keep": "all",
        "server.momentum": 0.0,
        f"{tier}.strategy": name,
        f"{tier}.options": OPTIONS.get(name, {}),
    }
    train_blobs(tmp_path / "whole", settings | {"server.rounds": 3})
    train_blobs(tmp_path / "parts", settings | {"server.rounds": 2})
    earlier = model_bytes(tmp_path / "parts")
    train_blobs(tmp_path / "parts", settings | {"server.rounds": 3})
    assert earlier != model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


class Remembering(flower.FedAvg):
    """Adds the number of its rounds so far to the mean."""

    rounds = 0

    def aggregate_train(self, server_round, replies):
        self.rounds += 1
        arrays, metrics = super().aggregate_train(server_round, replies)
        return ArrayRecord({name: Array(array.numpy() + self.rounds) for name, array in arrays.items()}), metrics


def test_a_strategy_object_aggregates_and_its_memory_is_checkpointed(tmp_path):
    for rounds, expected in [(1, 4 + 1), (2, 6.5 + 2)]:  # each round goes halfway to 8
        strategy = Remembering(min_available_nodes=50)
        result = train_scalar(tmp_path, [targets(8)], {"server.strategy": strategy, "server.rounds": rounds})
        assert (weight(result), strategy.rounds) == (expected, rounds)


def test_a_strategy_of_the_api_for_numpy_clients_works_too(tmp_path):
    result = train_scalar(tmp_path, [targets(2), targets(8), targets(99)], {"server.strategy": legacy.FedMedian()})
    assert weight(result) == 4


@pytest.mark.parametrize(
    ("strategy", "named"),
    [
        (flower.FedProx(proximal_mu=1.0), "client.proximal"),
        (flower.DifferentialPrivacyServerSideFixedClipping(flower.FedProx(proximal_mu=1.0), 0, 1, 2), "proximal"),
        (flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 1, 1, 2), "clips on the server"),
        (legacy.DifferentialPrivacyClientSideAdaptiveClipping(legacy.FedAvg(), 0, 2), "clips on the server"),
        (flower.FedAvg(fraction_train=0.5), "topology.fraction"),
        (legacy.FedAvg(fraction_fit=0.5), "topology.fraction"),
        (3.5, "a float"),
        ("math:pi", "a float"),
    ],
)
def test_an_object_that_cannot_do_its_work_here_is_refused(tmp_path, strategy, named):
    with pytest.raises(fedtier.InputError, match=named):
        train_scalar(tmp_path, [targets(8)], {"server.strategy": strategy})


def test_options_beside_an_object_are_refused(tmp_path):
    with pytest.raises(fedtier.InputError, match="cannot change a strategy object"):
        train_scalar(tmp_path, [targets(8)], {"server.strategy": flower.FedAdam(), "server.options": {"eta": 1}})


@pytest.mark.parametrize("api", [flower, legacy])
def test_flowers_clipping_on_the_server_wraps_a_strategy_that_would_wait_for_more_nodes(tmp_path, api):
    clipping = api.DifferentialPrivacyServerSideFixedClipping(api.FedAvg(), 0.0, 1.5, 1)
    assert weight(train_scalar(tmp_path, [targets(8)], {"server.strategy": clipping, "server.rounds": 2})) == 3


class Trailing(legacy.FedAvg):
    """The mean of its last two means, less the number of its rounds so far."""

    def __init__(self):
        super().__init__()
        self.last, self.seen = deque(maxlen=2), defaultdict(int)

    def aggregate_fit(self, server_round, results, failures):
        self.last.append(super().aggregate_fit(server_round, results, failures)[0])
        self.seen[server_round] += 1
        mean = sum(parameters_to_ndarrays(one)[0] for one in self.last) / len(self.last)
        return ndarrays_to_parameters([mean - len(self.seen)]), {}


@pytest.mark.parametrize(
    "make", [Trailing, lambda: flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAdam(), 0.1, 9.0, 1)]
)
def test_memory_in_flowers_types_or_in_a_wrapped_strategy_resumes_exactly(tmp_path, caplog, make):
    def trained(out, rounds):
        return weight(train_scalar(tmp_path / out, [targets(8)], {"server.strategy": make(), "server.rounds": rounds}))

    assert trained("parts", 2) != trained("parts", 4) == trained("whole", 4)
    assert "afresh" not in caplog.text


def test_memory_that_no_checkpoint_can_hold_is_named_on_resuming(tmp_path, caplog):
    class Opaque(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            self.thing = object()
            return super().aggregate_train(server_round, replies)

    for rounds in (1, 2):
        train_scalar(tmp_path, [targets(8)], {"server.strategy": Opaque(), "server.rounds": rounds})
    assert caplog.text.count("afresh") == caplog.text.count("Opaque.thing") == 1


def test_a_strategy_gets_the_claimed_rows_although_the_preset_bounds_them():
    settings = {"server.strategy": "FedAvg", "server.weighting": "bounded"}
    assert serve([sends(0, 1000), sends(4, 3000)], settings)[0] == pytest.approx(3)


def test_screening_lengthens_no_update_for_a_strategy_that_ignores_its_share():
    settings = {"server.strategy": "FedAvg", "server.screen": True, "client.lr": 0.2}
    assert serve([sends(0.02), sends(1)], settings, target=2.0)[0] == pytest.approx(0.51)

import math

import pytest
import torch

import fedtier
from tests.builders import (
    PLAIN,
    Clients,
    blobs,
    network,
    scalar,
    sends,
    start,
    targets,
    train_blobs,
    train_scalar,
    weight,
)

TUNING = {"edge.steps": 1, "edge.lr": 0.25}


def edge(clients, settings, begin=0.0):
    strategy = fedtier.EdgeStrategy.alone(scalar(), targets(0), PLAIN | settings)
    return start(strategy, scalar(begin), Clients(*clients))[0]["weight"].item()


def test_the_average_is_trained_further_on_public_rows():
    assert edge([sends(4), sends(12)], TUNING | {"edge.steps": 2}) == 2  # 8 → 4 → 2


def test_with_no_usable_update_an_edge_still_fine_tunes():
    assert edge([sends(math.nan)], TUNING, begin=6) == 3


def test_each_edge_round_starts_from_the_fine_tuned_average(tmp_path):
    settings = TUNING | {"topology.edges": 1, "edge.rounds": 2}
    result = train_scalar(tmp_path, [targets(4), targets(12)], settings, public=targets(0))
    assert weight(result) == 2.5  # devices 4, edge 2; devices 5, edge 2.5


def test_a_flat_server_fine_tunes_and_ignores_edge_rounds(tmp_path):
    result = train_scalar(tmp_path, [targets(4), targets(12)], TUNING | {"edge.rounds": 2}, public=targets(0))
    assert weight(result) == 2
    assert result.summary["bytes"]["edge_up"] == result.summary["bytes"]["edge_down"] == 0


@pytest.mark.parametrize(("weighting", "end"), [("examples", (2 * 2 + 4 * 4 + 2 * 8) / 8), ("equal", (3 + 8) / 2)])
def test_an_edge_with_one_device_counts_by_its_examples_or_as_an_equal(tmp_path, weighting, end):
    devices = [targets(4, 2), targets(8, 4), targets(16, 2)]  # they end at 2, 4 and 8; the last is alone
    settings = {"topology.edges": 2, "server.weighting": weighting, "edge.weighting": weighting}
    assert weight(train_scalar(tmp_path, devices, settings)) == pytest.approx(end)


@pytest.mark.parametrize("batch", [100, 8], ids=["whole batches", "minibatches"])
def test_fedavg_over_edges_of_unequal_size_equals_flat_fedavg(tmp_path, batch):
    devices = [blobs(rows, rows) for rows in (5, 40, 11, 23, 70, 8, 17)]
    settings = PLAIN | {"server.rounds": 3, "client.steps": 4, "client.batch": batch}

    def run(edges):
        given = settings | {"topology.edges": edges}
        return fedtier.simulate(network(), devices, blobs(9), settings=given, out=tmp_path / str(edges), progress=False)

    flat = run(0).state_dict()
    torch.testing.assert_close(run(3).state_dict(), flat)
    assert not torch.allclose(flat["0.weight"], network()[0].weight, atol=1e-2)


def test_each_edge_asks_its_share_of_its_devices(tmp_path):
    result = train_blobs(tmp_path, {"topology.devices": 8, "topology.fraction": 0.25})
    assert sum(result.summary["verdicts"].values()) == 3 * 2 * 2  # server rounds × edge rounds × edges

import json

import pytest

from benchmarks import rivals
from fedtier.simulation.api import run
from fedtier.simulation.arguments import Arguments
from fedtier.simulation.run import prepare
from tests.builders import blobs, network

SETTINGS = {"topology.edges": 2, "topology.devices": 6, "server.rounds": 3, "edge.rounds": 1, "client.steps": 5}
ATTACK = {"attack.kind": "sign", "attack.fraction": 0.3}


@pytest.mark.parametrize("defence", ["FLTrust", *rivals.IN_OUR_PLACE])
def test_a_rival_is_a_step_that_takes_the_place_of_screening(tmp_path, defence):
    flat = {"preset": "fedavg", "topology.edges": 0, "server.screen": True} if defence == "FLTrust" else {}
    given = Arguments(network(), blobs(180), blobs(60, 2), blobs(96, 3), None, None, None, SETTINGS | ATTACK | flat)
    settings, origin, _ = given.understood(None)
    simulation = rivals.defended(defence, prepare(settings, origin.trial(settings), origin))
    result = run(simulation, tmp_path, "", "local", progress=False)
    assert result.metrics["accuracy"] > 0.7  # chance is a third
    said = json.dumps(result.summary["nodes"])
    assert ("no weight" in said) == (defence == "FLTrust")
    assert "harms the model" not in said and "wrong way" not in said  # which screening says of these attackers

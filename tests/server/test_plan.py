import pytest

import fedtier
from fedtier.common.errors import InputError
from tests.builders import blobs, network


def simulate(out, values=()):
    settings = {"server.rounds": 1, "topology.devices": 2} | dict(values)
    return fedtier.simulate(network(), blobs(40), blobs(20), blobs(200), settings=settings, out=out)


def test_a_model_that_no_message_can_carry_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("fedtier.server.plan.MAX_FIELD", 100)
    with pytest.raises(InputError, match="Train a part of it"):
        simulate(tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("edges", [0, 2])
def test_public_rows_that_no_child_would_accept_stop_the_run(tmp_path, monkeypatch, edges):
    monkeypatch.setattr("fedtier.common.protocol.run_setup.MAX_UNPACKED", 1000)
    with pytest.raises(InputError, match="Give fewer or smaller public rows"):
        simulate(tmp_path, {"topology.edges": edges})

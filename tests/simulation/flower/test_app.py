import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from flwr.app import Context, RecordDict

import fedtier
from fedtier.common.config.settings import FREE_KEYS
from fedtier.link.flower.messages import ThinGrid
from fedtier.simulation.flower import app
from fedtier.simulation.flower.nodes import find_devices
from tests.data.schema.test_personal import private_table
from tests.flower_runtime import CHECKOUT, superlink
from tests.ward import configure, succeed, train, write


class Nodes(ThinGrid):
    """Calls the ClientApp as SuperNodes do. One more node is connected each time that the server looks."""

    def __init__(self, node_configs, run_config=None, connected=100):
        super().__init__()
        self.contexts = {
            900 - i: Context(1, 900 - i, config, RecordDict(), run_config or {})
            for i, config in enumerate(node_configs)
        }
        self.connected = connected

    def get_node_ids(self):
        self.connected += 1
        return list(self.contexts)[: self.connected]

    def send_and_receive(self, messages, *, timeout=None):
        return [app.client(message, self.contexts[message.metadata.dst_node_id]) for message in messages]


def assert_as_local(out, settings):
    local = fedtier.simulate(settings=settings, out=out.with_name("local"), progress=False)
    torch.testing.assert_close(safetensors.torch.load_file(out / "model.safetensors"), local.state_dict())


@pytest.mark.slow
def test_flwr_run_trains_as_many_devices_as_there_are_supernodes(tmp_path):
    with superlink(tmp_path) as flwr_run:
        output = flwr_run(CHECKOUT, "--run-config", "set='preset=fedavg server.rounds=2'")
    assert "saved in" in output, output
    (out,) = (tmp_path / "runs").iterdir()
    assert_as_local(out, {"preset": "fedavg", "server.rounds": 2, "topology.devices": 2})


def test_the_run_config_names_config_overrides_and_run(tmp_path):
    (tmp_path / "c.toml").write_text("preset = 'fedavg'\ndata.dirichlet = 0.3\nserver.rounds = 9")
    given = {"config": str(tmp_path / "c.toml"), "set": "server.rounds=2 topology.edges=2", "out": str(tmp_path / "r")}
    app.main(Nodes([{"partition-id": i} for i in (2, 0, 1)], given), SimpleNamespace(run_config=given))
    assert_as_local(tmp_path / "r", {"preset": "fedavg", "server.rounds": 2, "topology": {"devices": 3, "edges": 2}})


@pytest.mark.parametrize("named", [True, False])
def test_a_run_that_began_with_every_value_goes_on_as_under_simulate(cli, monkeypatch, named):
    write("a.csv", private_table())
    settings, run = {"data.source": "a.csv", "topology.devices": 2}, Path("runs/trial-default-0123abcd")
    with monkeypatch.context() as patch:  # release 0.1.0 recorded none of these settings
        later = {"data.redact", "data.values", "data.integers", "data.group", "data.time"}
        patch.setattr("fedtier.server.identity.FREE_KEYS", FREE_KEYS | later)
        patch.setattr("fedtier.common.config.settings.Data.released", True)
        train(cli, settings | {"data.redact": False, "data.split": "rows"})
    shutil.copytree("run", run)
    configure("trial.toml", settings | {"server.rounds": 3, "client.steps": 10})
    succeed(cli, "simulate", "trial.toml", "--out", "run")
    given = {"config": "trial.toml", "set": "", "out": str(run) * named}
    nodes = Nodes([{"partition-id": i} for i in range(2)], given)
    monkeypatch.setattr(app, "_SIMULATED", True)  # so that the nodes get back their state
    app.main(nodes, SimpleNamespace(run_config=given))
    assert list(run.parent.iterdir()) == [run]
    torch.testing.assert_close(*(safetensors.torch.load_file(Path(one, "model.safetensors")) for one in (run, "run")))


def test_nodes_that_register_late_are_awaited():
    nodes = Nodes([{"partition-id": i, "num-partitions": 3} for i in (1, 2, 0)], connected=0)
    assert find_devices(nodes, None) == [898, 900, 899]


def test_spare_nodes_are_left_out():
    assert find_devices(Nodes([{"partition-id": i} for i in range(3)]), 2) == [900, 899]


@pytest.mark.parametrize(
    ("configs", "devices", "remedy"),
    [
        ([{}], None, "--node-config partition-id=N"),
        ([{"partition-id": 0}, {"partition-id": 0}], None, "a number of its own"),
        ([{"partition-id": 0}, {"partition-id": 2}], None, "no gaps"),
        ([{"partition-id": 0, "num-partitions": 1}], 4, "num-supernodes=4"),
    ],
)
def test_nodes_that_cannot_be_the_devices_are_refused(configs, devices, remedy):
    with pytest.raises(fedtier.InputError, match=remedy):
        find_devices(Nodes(configs), devices)

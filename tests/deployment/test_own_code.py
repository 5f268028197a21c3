"""A task, a loader, a client and a strategy of the user's, named in each node's own CONFIG."""

import json

import pytest
import safetensors.torch
import torch

from tests.deployment.fleet import Deployment

CODE = """
import json
from pathlib import Path

import torch
from flwr.client import NumPyClient
from flwr.serverapp.strategy import FedAvg

import fedtier


def rows(path):
    return [{"x": torch.tensor(x), "note": "text", "y": 3 * x[0] - x[1]} for x in json.loads(Path(path).read_text())]


def model():
    return torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout(0.01))


class Absolute(fedtier.Task):
    def loss(self, model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]).abs()


class Plain(FedAvg):
    pass


def client(name, path):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [(parameters[0] + [[3, -1]]) / 2, parameters[1] / 2], len(rows(path)), {"rows": len(rows(path))}

    return Client()
"""
SETTINGS = {
    "model.source": "own_parts:model", "data.task": "own_parts:Absolute", "data.loader": "own_parts:rows",
    "data.source": "devices", "data.public": "public.json", "data.test": "test.json",
    "server.rounds": 3, "client.optimizer": "adamw", "client.lr": 0.03, "client.schedule": "cosine",
}  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "own_parts.py").write_text(CODE)
    (tmp_path / "devices").mkdir()
    for seed, name in enumerate(["public", "test", "devices/device-0", "devices/device-1"]):
        x = torch.randn(80, 2, generator=torch.Generator().manual_seed(seed))
        (tmp_path / f"{name}.json").write_text(json.dumps(x.tolist()))
    return tmp_path


def start_devices(fleet):
    for name in fleet.devices:
        fleet.launch(name, [*fleet.arguments(name)[:-2], "--data", fleet.folder / "devices" / f"{name}.json"])


@pytest.mark.parametrize("more", [{"edge.strategy": "own_parts:Plain"}, {"client.source": "own_parts:client"}], ids=str)
def test_a_deployment_gives_the_model_of_the_simulation(folder, cli, more):
    with Deployment(folder, 1, 2, SETTINGS | more) as fleet:
        fleet.start("server")
        fleet.start("edge-0", extra=[fleet.config])
        start_devices(fleet)
        fleet.finish()
        assert fleet.model("device-1") == fleet.model() and fleet.summary()["metrics"]["loss"] < 0.5
        assert fleet.summary().get("client_metrics") == ({"rows": 80} if "client.source" in more else None)
        scored = cli("evaluate", folder / "device-1", folder / "test.json")
        assert json.loads(scored.stdout) == pytest.approx(fleet.summary()["metrics"])
        assert cli("simulate", fleet.config, "--out", "simulated").returncode == 0
        simulated = safetensors.torch.load_file(folder / "simulated" / "model.safetensors")
        torch.testing.assert_close(safetensors.torch.load(fleet.model()), simulated)


def test_a_node_never_imports_what_only_its_parent_names(folder):
    (folder / "edge.toml").write_text('model.source = "own_parts:model"')
    with Deployment(folder, 1, 2, SETTINGS) as fleet:
        fleet.start("server")
        fleet.start("edge-0", extra=[folder / "edge.toml"])
        start_devices(fleet)
        assert fleet.wait("edge-0") == 2 and "CONFIG that sets data.task" in fleet.log("edge-0")


def test_a_loader_gives_test_and_public_rows_out_of_the_source_if_they_are_no_paths(folder, cli):
    settings = SETTINGS | {"data.test": 0.25, "data.public": 20}
    (folder / "trial.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    assert cli("simulate", "trial.toml", "--out", "run").returncode == 0
    details = json.loads((folder / "run" / "details.json").read_text())
    assert (details["test_rows"], details["public_rows"]) == (40, 20)

import json
import signal

import pytest
import safetensors.torch
import torch

from fedtier.link.pki.credentials import load_credentials
from fedtier.link.pki.enrolment import Enrolment, enrol
from tests.deployment.fleet import Deployment, free_port

SHORT = {"server.rounds": 2}
ENDLESS = {"server.rounds": 10**6, "client.steps": 1}


def answered(fleet):
    """Who answered in the last round."""
    lines = (fleet.out / "history.jsonl").read_text().split("\n")[:-1]
    return {verdict["node"] for verdict in json.loads(lines[-1])["verdicts"] if verdict["verdict"] != "missing"}


def end_soon(fleet):
    """Have the server of an endless run stop after two more rounds."""
    fleet.kill("server")
    fleet.start("server", extra=["--set", f"server.rounds={fleet.rounds() + 2}"])


@pytest.mark.parametrize("edges", [0, 2])
def test_under_fedavg_a_deployment_agrees_with_its_simulation(tmp_path, cli, edges):
    with Deployment(tmp_path, edges, 4, {**SHORT, "preset": "fedavg", "data.dirichlet": 0.5}) as fleet:
        fleet.start()
        fleet.finish()
    assert cli("simulate", fleet.config, "--out", "simulated").returncode == 0
    simulated = safetensors.torch.load_file(tmp_path / "simulated" / "model.safetensors")
    torch.testing.assert_close(safetensors.torch.load(fleet.model()), simulated)
    assert all(fleet.model(device) == fleet.model() for device in fleet.devices)


@pytest.mark.parametrize("order", ["device-0 edge-0 server", "server device-0 edge-0", "edge-0 server device-0"])
def test_nodes_start_in_any_order(tmp_path, order):
    with Deployment(tmp_path, 1, 1, SHORT) as fleet:
        for name in order.split():
            fleet.start(name)
            fleet.until(lambda name=name: fleet.log(name))
        fleet.finish()
        assert fleet.summary()["verdicts"] == {"kept": 4}


def test_a_device_joins_late_leaves_and_returns(tmp_path):
    with Deployment(tmp_path, 1, 2, {**ENDLESS, "server.wait": 0, "edge.deadline": 1}) as fleet:
        fleet.start("server", "edge-0", "device-0")
        fleet.until(fleet.rounds)
        for _ in range(2):
            fleet.start("device-1")
            fleet.until(lambda: "device-1" in answered(fleet))
            fleet.kill("device-1")
            fleet.until(lambda: answered(fleet) == {"edge-0", "device-0"})


def test_below_the_quorum_no_round_is_spent_and_status_fails(tmp_path, cli):
    with Deployment(tmp_path, 0, 2, {**ENDLESS, "server.deadline": 0.5, "server.quorum": 1}) as fleet:
        fleet.start()
        fleet.until(fleet.rounds)
        fleet.kill("device-1")
        fleet.until(lambda: "waiting for device-1" in (status := fleet.status())["reason"] and gone(status))
        done, written = fleet.rounds(), fleet.status()["written"]
        fleet.until(lambda: fleet.status()["written"] > written + 1)
        assert fleet.rounds() == done and cli("status", fleet.out).returncode == 1
        fleet.start("device-1")
        fleet.until(lambda: fleet.rounds() > done and cli("status", fleet.out).returncode == 0)


def gone(status):
    return [node["name"] for node in status["nodes"] if not node["connected"]]


def test_a_run_finishes_without_an_edge_and_a_third_of_the_devices_and_names_them(tmp_path):
    with Deployment(tmp_path, 3, 6, ENDLESS, constants={"PATIENCE": 4.0}) as fleet:
        fleet.start()
        fleet.until(fleet.rounds)
        fleet.kill("edge-2", "device-0", "device-2")
        end_soon(fleet)
        fleet.finish("server", "edge-0", "edge-1", "device-1", "device-3")
        assert fleet.summary()["missing"] == ["device-0", "device-2", "device-4", "device-5", "edge-2"]
        assert "device-0, device-2, device-4, device-5, edge-2" in fleet.log("server")


def test_a_device_moves_to_its_next_edge(tmp_path):
    with Deployment(tmp_path, 2, 2, ENDLESS, constants={"PATIENCE": 1.5}) as fleet:
        fleet.start("server", "edge-0", "edge-1", "device-0")
        fleet.start("device-1", extra=["--edge", fleet.address["edge-0"]])
        fleet.until(fleet.rounds)
        fleet.kill("edge-1")
        fleet.until(lambda: answered(fleet) == {"edge-0", "device-0", "device-1"})


def test_nodes_that_stay_train_the_next_run_as_new_ones_would_and_more_rounds_extend_it(tmp_path):
    with Deployment(tmp_path / "new", 1, 2, {"server.rounds": 3}) as new:
        new.start()
        new.finish()
    with Deployment(tmp_path / "old", 1, 2, SHORT) as fleet:
        fleet.start(*fleet.edges, *fleet.devices, extra=["--stay"])
        for out, setting in (("first", "seed=1"), ("second", "seed=0"), ("second", "server.rounds=3")):
            fleet.out = tmp_path / out
            fleet.start("server", extra=["--set", setting])
            fleet.finish("server")
            fleet.until(lambda: all(holds_the_model(fleet, device) for device in fleet.devices))
        assert fleet.model() == new.model()


def holds_the_model(fleet, device):
    return (fleet.folder / device / "model.safetensors").exists() and fleet.model(device) == fleet.model()


def test_an_edge_drops_a_request_of_a_run_that_was_given_up(tmp_path):
    with Deployment(tmp_path, 1, 1, {**SHORT, "server.wait": 0}) as fleet:
        fleet.start("server", extra=["--set", "server.rounds=1000000"])
        fleet.start("edge-0", "device-0")
        fleet.until(fleet.rounds)
        fleet.kill("device-0")
        fleet.until(lambda: gone(fleet.status()))  # so the edge is working on a request
        fleet.kill("server")
        fleet.out = tmp_path / "next"
        fleet.start("server")
        fleet.until(lambda: fleet.log("edge-0").count("joining run") == 2)
        fleet.start("device-0")
        fleet.finish()
        assert fleet.log("device-0").count("joining run") == 2 and holds_the_model(fleet, "device-0")


@pytest.mark.parametrize("edges", [0, 1])
def test_a_device_that_was_away_at_the_end_gets_the_final_model(tmp_path, edges):
    with Deployment(tmp_path, edges, 2, ENDLESS, constants={"PATIENCE": 1.5}) as fleet:
        fleet.start()
        fleet.until(fleet.rounds)
        fleet.kill("device-1")
        end_soon(fleet)
        fleet.finish("server", *fleet.edges, "device-0")
        parent = fleet.parent("device-1")
        assert "device-1 did not confirm the final model" in fleet.log(parent)
        fleet.constants["PATIENCE"] = 5.0  # the parent must outlast the device's pause between two calls
        (tmp_path / "device-1.log").unlink()
        fleet.start("device-1")
        fleet.said("device-1", "no connection to")
        fleet.start(parent, extra=[] if edges else ["--set", f"server.rounds={fleet.rounds()}"])
        fleet.finish()
        assert holds_the_model(fleet, "device-1")


def test_a_device_revoked_behind_an_edge_is_put_out_and_the_run_goes_on(tmp_path, cli):
    with Deployment(tmp_path, 1, 2, ENDLESS) as fleet:
        fleet.start()
        fleet.until(fleet.rounds)
        assert cli("revoke", fleet.fleet, "device-1").returncode == 0
        assert fleet.wait("device-1") == 2 and "its certificate is revoked" in fleet.log("device-1")
        fleet.said("edge-0", "refused device-1 at")
        fleet.until(lambda: answered(fleet) == {"edge-0", "device-0"})
        fleet.kill("server", "edge-0")
        fleet.start("edge-0", "device-1")  # the edge remembers, with no server to tell it
        assert fleet.wait("device-1") == 2


def test_status_warns_of_two_live_holders_behind_an_edge(tmp_path, cli):
    with Deployment(tmp_path, 1, 2, SHORT) as fleet:
        fleet.start("server", "edge-0", "device-0")
        fleet.said("edge-0", "device-0 joined")
        fleet.until(lambda: fleet.status()["state"])
        (tmp_path / "copy").mkdir()
        (tmp_path / "copy" / "credentials.pem").write_bytes((tmp_path / "device-0" / "credentials.pem").read_bytes())
        fleet.launch("copy", [*fleet.arguments("device-0"), "--state", tmp_path / "copy"])
        (warning,) = fleet.until(lambda: json.loads(cli("status", fleet.out, "--json").stdout)["warnings"])
        assert "device-0" in warning


def test_two_servers_cannot_share_a_run(tmp_path):
    with Deployment(tmp_path, 0, 1, SHORT) as fleet:
        fleet.start("server")
        fleet.said("server", "listening")
        fleet.launch("second", [*fleet.arguments("server"), "--listen", f"127.0.0.1:{free_port()}"])
        assert fleet.wait("second") == 2 and "in use by another process" in fleet.log("second")
        fleet.start("device-0")
        fleet.finish()


def test_the_server_logs_a_stranger_and_stops_on_sigterm(tmp_path):
    """Started as users start it: what gRPC logs is settled before any import, and the interpreter must wind down."""
    enrol(tmp_path / "other", Enrolment(names=["stranger"], role="client", out=tmp_path))
    with Deployment(tmp_path / "ours", 0, 1, SHORT, forked=False) as fleet:
        # It trusts our server, or it would hang up before showing its own certificate.
        stranger, ours = (
            load_credentials(folder, "client") for folder in (tmp_path / "stranger", fleet.folder / "device-0")
        )
        (tmp_path / "stranger" / "credentials.pem").write_bytes(stranger.key + stranger.certificate + ours.parents)
        fleet.start("server")
        fleet.said("server", "listening")
        fleet.launch("stranger", [*fleet.arguments("device-0"), "--state", tmp_path / "stranger"])
        fleet.said("stranger", "no connection to")
        for name in ("stranger", "server"):
            fleet.signal(name, signal.SIGTERM)
        fleet.finish("stranger", "server")
        assert "Handshake failed" in fleet.log("server")

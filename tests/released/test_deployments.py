import json
import time
from pathlib import Path

import pytest

from tests.deployment.fleet import Deployment
from tests.released.checks import (
    assert_predicts_as_released,
    assert_went_on,
    history,
    succeed,
)

DEVICES = ("device-0", "device-1")


@pytest.fixture
def fleet(tmp_path):
    """Only its ports and processes are used: the FLEET, the CONFIG and the states are the release's."""
    with Deployment(tmp_path / "logs", 1, 2) as deployment:
        yield deployment


def start(fleet, states, out, rounds, *extra):
    """Paths are absolute, because the nodes do not start in the test's working folder."""
    here, server, edge = Path.cwd(), fleet.address["server"], fleet.address["edge-0"]
    run = ["--fleet", here / "throwaway-fleet", "--out", here / out, "--set", f"server.rounds={rounds}"]
    fleet.launch("server", ["server", here / "server.toml", *run, "--listen", server, "--live", "off"])
    fleet.launch("edge-0", ["edge", "--state", here / states / "edge-0", "--listen", edge, "--server", server, *extra])
    for name in DEVICES:
        rows = here / f"{name}.csv"
        fleet.launch(name, ["client", "--state", here / states / name, "--edge", edge, "--data", rows, *extra])


def all_hold(states, run):
    model = Path(run, "model.safetensors").read_bytes()
    return all(Path(states, name, "model.safetensors").read_bytes() == model for name in DEVICES)


def test_a_device_predicts_as_it_did(cli):
    assert_predicts_as_released(cli, "delivered/device-0", "device.csv")
    assert_predicts_as_released(cli, "delivered/run", "device.csv")


@pytest.mark.parametrize("run", ["delivered/run", "interrupted-fleet/run"])
def test_status_and_report_read_a_servers_run(cli, run):
    written = json.loads(Path(run, "status.json").read_text())
    done = cli("status", run, "--json")
    health = json.loads(done.stdout)
    assert (health["state"], health["round"], health["warnings"]) == (written["state"], written["round"], [])
    assert [node["name"] for node in health["nodes"]] == ["edge-0", *DEVICES]
    assert done.returncode == (written["state"] != "finished" and time.time() > written["written"] + 15)
    Path(run, "report.html").unlink(missing_ok=True)
    assert "1 edge, 2 devices" in Path(succeed(cli, "report", run).strip()).read_text()


def test_an_interrupted_fleet_goes_on_from_its_round_and_weights(fleet):
    before = history(run := "interrupted-fleet/run")
    start(fleet, "interrupted-fleet", run, len(before) + 2)  # the edge may have its answer to the first already
    fleet.finish()
    assert_went_on(run, before, "fleet", more=2)
    answered = {v["node"] for v in history(run)[-1]["verdicts"] if v["verdict"] in ("kept", "rejected", "abstained")}
    assert answered == {"edge-0", *DEVICES} and all_hold("interrupted-fleet", run)


def test_a_finished_fleet_that_is_started_again_keeps_its_model(fleet, cli):
    before, model = history("delivered/run"), Path("delivered/run/model.safetensors").read_bytes()
    Path("delivered/device-0/model.safetensors").unlink()
    fleet.constants["PATIENCE"] = 3.0  # for which a server with no round left waits for nodes to dial
    start(fleet, "delivered", "delivered/run", 5, "--stay")
    fleet.finish("server")
    assert history("delivered/run") == before
    for folder in ("run", *DEVICES):
        assert Path("delivered", folder, "model.safetensors").read_bytes() == model
    assert "damaged" not in fleet.log("server")
    assert_predicts_as_released(cli, "delivered/device-1", "device.csv")


def test_finished_nodes_join_a_new_run_and_get_its_model(fleet):
    start(fleet, "delivered", "next", 3, "--stay")
    fleet.finish("server")
    fleet.until(lambda: all_hold("delivered", "next"))
    assert json.loads(Path("next/summary.json").read_text())["missing"] == []


def test_the_fleet_knows_its_members_and_its_revocations_and_enrols_a_node_that_joins_old_ones(fleet, cli):
    enrol = ("enrol", "throwaway-fleet", "--role", "client", "--out", "interrupted-fleet")
    assert "already enrolled" in succeed(cli, *enrol, "device-0")
    assert "already revoked" in succeed(cli, "revoke", "throwaway-fleet", "revoked")
    Path("interrupted-fleet/device-1").rename("lost")
    succeed(cli, *enrol, "device-1", "--renew")
    start(fleet, "interrupted-fleet", "next", 3)
    fleet.finish()
    assert all_hold("interrupted-fleet", "next")
    revoked = ["--state", Path("delivered/revoked").resolve(), "--data", Path("device-0.csv").resolve()]
    start(fleet, "interrupted-fleet", "endless", 1_000_000, "--stay")
    fleet.until(lambda: Path("endless/history.jsonl").exists())
    fleet.launch("revoked", ["client", *revoked, "--edge", fleet.address["edge-0"]])
    assert fleet.wait("revoked") == 2 and "revoked" in fleet.log("revoked")

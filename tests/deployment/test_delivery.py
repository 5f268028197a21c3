"""Which model ends up on the devices."""

import hashlib
import json
import shutil
import signal

import pytest

from fedtier.common.protocol.messages import pack, unpack
from fedtier.common.storage.store import Checkpoint
from fedtier.link.grpc.frames import Final
from fedtier.link.pki.enrolment import REVOKED
from tests.builders import assignments
from tests.deployment.fleet import Deployment

QUICK = {"PATIENCE": 3.0}
SHORT = {"server.rounds": 1}
LINE = {
    "preset": "fedavg",
    "server.rounds": 3,
    "data.public": "public.csv",
    "data.test": "test.csv",
    "data.label": "y",
    "data.task": "regression",
}


def write_line(file, slope=2):
    file.write_text("x,y\n" + "".join(f"{i / 7},{slope * i / 7 + i % 3 / 4}\n" for i in range(-60, 60)))


def on_a_line(folder, edges, devices=1):
    """Its devices are started with `start_on_file`."""
    for name in ("public", "test", "rows"):
        write_line(folder / f"{name}.csv")
    return Deployment(folder, edges, devices, LINE, constants=QUICK)


def start_on_file(fleet, *extra):
    place = ["--state", fleet.folder / "device-0", "--edge", fleet.address[fleet.parent("device-0")]]
    fleet.launch("device-0", ["client", *place, "--data", fleet.folder / "rows.csv", *extra])


def serve(fleet, out, settings=()):
    """The server's exit status."""
    fleet.out = fleet.folder / out
    fleet.start("server", extra=assignments(dict(settings)))
    return fleet.wait("server")


def digest(model):
    return hashlib.sha256(model).hexdigest()[:16]


def shown(fleet):
    return {node["model"] for node in fleet.status()["nodes"] if node["role"] == "client"}


def file_of(fleet, device="device-0", name="model"):
    return fleet.folder / device / f"{name}.safetensors"


def gets(fleet, model, device="device-0"):
    fleet.until(lambda: file_of(fleet, device).exists() and fleet.model(device) == model)


@pytest.mark.parametrize("edges", [0, 1])
def test_a_model_worse_than_its_start_reaches_no_device_and_everyone_stops(tmp_path, cli, edges):
    with on_a_line(tmp_path, edges) as fleet:
        for name in fleet.edges:
            fleet.start(name, extra=["--stay"])
        start_on_file(fleet, "--stay")
        assert serve(fleet, "good") == 0, fleet.logs()
        good = fleet.model()
        write_line(tmp_path / "rows.csv", slope=1)  # a sensor has drifted
        for _ in range(2):
            assert serve(fleet, "bad", {"model.start": str(tmp_path / "good")}) == 1, fleet.logs()
            assert fleet.model("device-0") == good != fleet.model() and shown(fleet) == {digest(good)}
        assert "clearly worse than model.start" in fleet.summary()["withheld"]
        assert "error: the model was withheld" in fleet.log("server")
        assert "the model was withheld" in cli("status", fleet.out).stdout
        assert serve(fleet, "next", {"model.start": str(tmp_path / "bad")}) == 2

        fleet.kill(*fleet.edges, "device-0")
        for name in fleet.edges:
            fleet.start(name)
        start_on_file(fleet)
        fleet.finish(*fleet.edges, "device-0")
        assert fleet.model("device-0") == good


@pytest.mark.parametrize(("rate", "reason"), [(1e-9, "no better than guessing"), (1e6, "no device's update")])
def test_a_useless_model_is_withheld_also_from_a_device_that_comes_late(tmp_path, rate, reason):
    settings = {**SHORT, "preset": "fedavg", "client.lr": rate, "client.decay": 0.1, "server.wait": 0}
    with Deployment(tmp_path, 1, 2, settings, constants=QUICK) as fleet:
        fleet.start("edge-0", extra=["--stay"])
        fleet.start("device-0")
        assert serve(fleet, "run") == 1 and reason in fleet.summary()["withheld"]
        fleet.start("device-1")
        fleet.finish(*fleet.devices)
        assert all("withheld" in fleet.log(name) and not file_of(fleet, name).exists() for name in fleet.devices)


@pytest.mark.parametrize("edges", [0, 1])
def test_a_server_started_on_an_earlier_run_rolls_every_device_back(tmp_path, cli, edges):
    with Deployment(tmp_path, edges, 2, SHORT, constants=QUICK) as fleet:
        fleet.start(*fleet.edges, *fleet.devices, extra=["--stay"])
        models = []
        for out, seed in (("first", 0), ("second", 1), ("first", 0), ("second", 1)):
            assert serve(fleet, out, {"seed": seed}) == 0, fleet.logs()
            models.append(fleet.model())
            assert {fleet.model(name) for name in fleet.devices} == {models[-1]}
            assert shown(fleet) == {digest(models[-1])}
            if models[1:]:
                assert file_of(fleet, name="model.previous").read_bytes() == models[-2] != models[-1]
        assert cli("status", fleet.out).stdout.count(f"{digest(models[-1])} (this run)") == 2


def test_a_rollback_reaches_an_absent_device_and_an_edge_that_missed_it_does_not_undo_it(tmp_path):
    with Deployment(tmp_path, 2, 2, SHORT, constants=QUICK) as fleet:
        fleet.start(*fleet.edges, *fleet.devices, extra=["--stay"])
        assert serve(fleet, "first") == serve(fleet, "second", {"seed": 1}) == 0
        fleet.kill("edge-1", *fleet.devices)
        assert serve(fleet, "first") == 0
        fleet.start("device-0", extra=["--stay", "--edge", fleet.address["edge-1"]])
        gets(fleet, fleet.model())
        fleet.kill("edge-0")
        fleet.start("edge-1", extra=["--stay"])
        fleet.said("edge-1", "later notice from the server")
        assert fleet.model("device-0") == fleet.model()


@pytest.mark.parametrize("edges", [0, 1])
def test_a_run_restored_from_a_backup_and_finished_again_gives_its_new_model(tmp_path, edges):
    with Deployment(tmp_path, edges, 2, SHORT, constants=QUICK) as fleet:
        fleet.start(*fleet.edges, *fleet.devices, extra=["--stay"])
        assert serve(fleet, "run") == 0
        shutil.copytree(fleet.out, tmp_path / "restored")
        assert serve(fleet, "run", {"server.rounds": 3}) == 0
        before = fleet.model()
        fleet.kill("device-1")
        assert serve(fleet, "restored", {"server.rounds": 3, "server.wait": 0}) == 0, fleet.logs()
        assert fleet.model("device-0") == fleet.model() != before


@pytest.mark.parametrize("edges", [0, 1])
def test_a_model_file_that_was_lost_or_cut_short_is_sent_again(tmp_path, edges):
    with Deployment(tmp_path, edges, 2, SHORT, constants=QUICK) as fleet:
        fleet.start()
        fleet.finish()
        file_of(fleet, "device-0").unlink()
        file_of(fleet, "device-1").write_bytes(fleet.model()[:-9])
        fleet.start()
        fleet.finish()
        assert fleet.model("device-0") == fleet.model("device-1") == fleet.model()
        assert not file_of(fleet, "device-1", "model.previous").exists()


def test_a_running_device_mends_its_file_but_keeps_a_previous_model_that_was_put_back(tmp_path, cli):
    with on_a_line(tmp_path, 1) as fleet:
        fleet.start("edge-0", extra=["--stay"])
        start_on_file(fleet, "--stay")
        assert serve(fleet, "first") == 0
        first, previous = fleet.model(), file_of(fleet, name="model.previous")
        assert serve(fleet, "second", {"seed": 1}) == 0
        file_of(fleet).write_bytes(fleet.model()[:-1] + bytes([fleet.model()[-1] ^ 1]))
        gets(fleet, fleet.model())
        assert previous.read_bytes() == first
        old, same, new = (cli("predict", run, "rows.csv").stdout for run in ("first", previous, "device-0"))
        assert old == same != new

        previous.replace(file_of(fleet))
        fleet.said("device-0", "its previous model has been put back")
        assert fleet.model("device-0") == first
        assert serve(fleet, "second", {"seed": 1}) == 0
        assert (fleet.model("device-0"), previous.read_bytes()) == (fleet.model(), first)


def test_nodes_that_know_their_model_only_by_run_and_round_go_on(tmp_path):
    with Deployment(tmp_path, 1, 2, SHORT, constants=QUICK) as fleet:
        fleet.start()
        fleet.finish()
        for name in (*fleet.edges, *fleet.devices):  # as the first release left them
            store = Checkpoint(tmp_path / name / "state.sqlite")
            final = unpack(store.get("holds"), Final)
            store.put("holds", pack((final.run, final.rounds)))
            for key in ("models", "heard", "notice"):
                store.put(key, None)
            store.commit()
            store.close()
        first = fleet.model()
        file_of(fleet, "device-1").unlink()
        fleet.start(*fleet.edges, *fleet.devices, extra=["--stay"])
        gets(fleet, first, "device-1")
        assert serve(fleet, "next", {"seed": 1}) == 0
        assert fleet.model("device-0") == fleet.model() and file_of(fleet, name="model.previous").read_bytes() == first


def test_a_device_waits_for_rows_that_are_missing_and_resumes_with_those_it_has_kept(tmp_path):
    with on_a_line(tmp_path, 0) as fleet:
        (tmp_path / "rows.csv").unlink()
        start_on_file(fleet)
        assert fleet.wait("device-0") == 2
        start_on_file(fleet, "--stay")
        fleet.start("server", extra=["--set", "server.rounds=1000000"])
        fleet.said("device-0", "staying out of this round")
        write_line(tmp_path / "rows.csv")
        fleet.until(fleet.rounds)
        fleet.kill("server", "device-0")
        (tmp_path / "rows.csv").unlink()
        start_on_file(fleet)
        assert serve(fleet, "run", {"server.rounds": fleet.rounds() + 3}) == 0
        fleet.finish("device-0")
        assert fleet.model("device-0") == fleet.model()


def test_revocations_that_cannot_be_read_are_reported_and_the_last_list_stays(tmp_path, cli):
    with Deployment(tmp_path, 0, 2, SHORT) as fleet:
        assert cli("revoke", fleet.fleet, "device-1").returncode == 0
        fleet.start("server")
        fleet.until(lambda: fleet.status()["state"])
        whole = (fleet.fleet / REVOKED).read_bytes()
        (fleet.fleet / REVOKED).write_bytes(whole[:3])
        (warning,) = fleet.until(lambda: json.loads(cli("status", fleet.out, "--json").stdout)["warnings"])
        assert f"{REVOKED} is damaged" in warning
        fleet.start("device-1")
        assert fleet.wait("device-1") == 2
        (fleet.fleet / REVOKED).write_bytes(whole)
        fleet.until(lambda: not fleet.status()["warnings"])
        fleet.signal("server", signal.SIGTERM)
        fleet.finish("server")
        assert fleet.log("server").count(warning) == 1 and "can be read again" in fleet.log("server")

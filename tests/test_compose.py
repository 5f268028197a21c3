import json
import os
import re
import shutil
import subprocess
import time
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml

CHECKOUT = Path(__file__).parent.parent
COMPOSE = yaml.safe_load((CHECKOUT / "docker-compose.yml").read_text())
SERVICES = COMPOSE["services"]
EDGES, DEVICES = ["edge-0", "edge-1"], [f"device-{i}" for i in range(6)]
NODES = ["server", *EDGES, *DEVICES]


def flag(service, name):
    words = SERVICES[service]["command"].split()
    return words[words.index(name) + 1]


def mounting(volume):
    return {name for name, service in SERVICES.items() if any(m.startswith(f"{volume}:") for m in service["volumes"])}


def neighbours(one, other):
    return bool(set(SERVICES[one]["networks"]) & set(SERVICES[other]["networks"]))


def test_the_services_are_the_fleet_that_the_server_waits_for():
    assert set(SERVICES) == {"prepare", "enrol", *NODES}
    assert tomllib.loads((CHECKOUT / "docker/demo.toml").read_text())["topology"] == {"edges": 2, "devices": 6}
    assert [flag(device, "--partition") for device in DEVICES] == list("012345")


def test_a_node_shares_a_network_with_its_parent_and_a_device_none_with_the_server():
    assert all(network["internal"] for name, network in COMPOSE["networks"].items() if name != "page")
    assert all(neighbours(edge, flag(edge, "--server").split(":")[0]) for edge in EDGES)
    assert all(neighbours(device, flag(device, "--edge").split(":")[0]) for device in DEVICES)
    assert not any(neighbours(device, "server") for device in DEVICES)


def test_only_the_live_page_is_published_and_only_on_loopback():
    port = flag("server", "--live").removeprefix("0.0.0.0:")
    assert {name: s["ports"] for name, s in SERVICES.items() if "ports" in s} == {
        "server": [f"127.0.0.1:{port}:{port}"]
    }
    assert [name for name in NODES if "page" in SERVICES[name]["networks"]] == ["server"]


def test_a_key_is_mounted_by_no_other_node():
    assert mounting("fleet") == {"enrol", "server"}
    assert mounting("signing") == {"enrol"}
    assert SERVICES["enrol"]["environment"]["FEDTIER_SIGNING_KEY"].startswith("/signing/")
    for node in EDGES + DEVICES:
        assert mounting(node) == {"prepare", "enrol", node}
        assert SERVICES[node]["volumes"] == [f"{node}:{flag(node, '--state')}"]


def test_only_the_step_that_hands_over_folders_is_root():
    assert [name for name, service in SERVICES.items() if {"user", "cap_add"} & service.keys()] == ["prepare"]
    assert all("\nUSER 10001:10001\n" in file.read_text() for file in CHECKOUT.glob("docker/Dockerfile*"))


def test_the_devices_alone_have_the_small_image_and_a_memory_limit():
    small = {name: service["mem_limit"] for name, service in SERVICES.items() if service["image"] == "fedtier-device"}
    assert small == dict.fromkeys(DEVICES, "256m")
    built = {service["image"]: service["build"]["dockerfile"] for service in SERVICES.values() if "build" in service}
    assert built == {"fedtier": "docker/Dockerfile", "fedtier-device": "docker/Dockerfile.device"}


@pytest.mark.parametrize("node", NODES)
def test_a_node_uses_tls_is_watched_and_restarts_only_after_a_crash(node):
    service = SERVICES[node]
    assert "insecure" not in str(service).lower()
    assert service["depends_on"] == {"enrol": {"condition": "service_completed_successfully"}}
    assert "restart" not in service and service["entrypoint"] == ["sh", "/supervise.sh", "fedtier"]
    if node != "server":
        port = int(flag(node, "--server" if node in EDGES else "--edge").split(":")[1])
        assert f":{port:04X} 01 " in service["healthcheck"]["test"]


def supervised(script):
    command = ["sh", CHECKOUT / "docker/supervise.sh", "sh", "-c", script]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("ending", "status", "starts"), [("exit 0", 0, 1), ("exit 1", 1, 1), ("exit 2", 2, 1), ("kill -9 $$", 137, 11)]
)
def test_only_a_crash_is_followed_by_a_restart(ending, status, starts):
    node = supervised(f"echo started; {ending}")
    assert (node.communicate(timeout=60)[0].count("started"), node.returncode) == (starts, status)


def test_a_stop_reaches_the_node_and_its_status_comes_back():
    node = supervised("trap 'echo stopped; exit 0' TERM; sleep 0.1; echo started; while sleep 0.1; do :; done")
    assert node.stdout.readline() == "started\n"
    node.terminate()
    assert (node.communicate(timeout=60)[0], node.returncode) == ("stopped\n", 0)


class Project:
    """A copy of the checkout, under a project name of its own."""

    def __init__(self, folder):
        self.folder, self.name = folder, f"fedtier-test-{os.getpid()}"
        self.settings = "server.rounds=60"
        for name in ("fedtier", "device", "docker", "scripts"):
            shutil.copytree(CHECKOUT / name, folder / name)
        for name in (
            "docker-compose.yml",
            ".dockerignore",
            "pyproject.toml",
            "constraints.txt",
            "README.md",
            "LICENSE",
        ):
            shutil.copy(CHECKOUT / name, folder)

    def docker(self, *arguments, check=True):
        env = os.environ | {"COMPOSE_PROJECT_NAME": self.name, "FEDTIER_SET": self.settings}
        done = subprocess.run(
            ["docker", *arguments], cwd=self.folder, env=env, capture_output=True, text=True, timeout=1200
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def container(self, service):
        return f"{self.name}-{service}-1"

    def inspect(self, services):
        return json.loads(self.docker("inspect", *map(self.container, services)).stdout)

    def exits(self):
        return self.docker("wait", *map(self.container, SERVICES)).stdout.split()

    def reaches(self, service, address):
        dial = f"import socket; socket.create_connection(({address!r}, 9000), 3)"
        return not self.docker("exec", self.container(service), "python", "-c", dial, check=False).returncode


@pytest.fixture
def project(tmp_path):
    probes = (["docker", "info"], ["docker", "compose", "version"])
    if not shutil.which("docker") or any(subprocess.run(probe, capture_output=True).returncode for probe in probes):
        pytest.skip("needs a Docker engine with Compose")
    project = Project(tmp_path)
    yield project
    project.docker("compose", "down", "--volumes")


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def live_page(project):
    address = re.search(r"live at (\S+)", project.docker("compose", "logs", "server").stdout)[1]
    with urlopen(address, timeout=30) as page:
        return page.read().decode()


@pytest.mark.docker
def test_compose_trains_through_a_kill_and_a_second_up_changes_nothing(project):
    run = project.folder / "runs/compose"
    project.docker("compose", "up", "--detach")
    until(lambda: (run / "history.jsonl").exists() and (run / "history.jsonl").stat().st_size)

    # With a device frozen the round waits, so the run cannot end under the checks.
    project.docker("pause", project.container("device-5"))
    (server,) = project.inspect(["server"])
    address = server["NetworkSettings"]["Networks"][f"{project.name}_backbone"]["IPAddress"]
    until(lambda: "live · training" in live_page(project))  # it follows the status, which is written once a second
    assert project.reaches("edge-0", address)
    assert not project.reaches("device-0", address)
    until(lambda: all(node["State"]["Health"]["Status"] == "healthy" for node in project.inspect(NODES[:-1])))

    assert project.docker("exec", project.container("device-0"), "python", "-c", "import torch", check=False).returncode

    project.docker("kill", project.container("edge-1"))
    assert not (run / "summary.json").exists()
    project.docker("start", project.container("edge-1"))
    project.docker("unpause", project.container("device-5"))
    assert set(project.exits()) == {"0"}
    summary, model = json.loads((run / "summary.json").read_text()), (run / "model.safetensors").read_bytes()
    assert (summary["rounds"], summary["missing"]) == (60, [])
    assert summary["metrics"]["accuracy"] > 0.9
    for device in project.inspect(DEVICES):
        assert (device["HostConfig"]["Memory"], device["State"]["OOMKilled"]) == (256 << 20, False)
        assert project.docker("logs", device["Id"]).stderr.count("joining run") == 1
    assert run.stat().st_uid == run.parent.stat().st_uid == os.getuid()

    project.docker("compose", "up")
    assert set(project.exits()) == {"0"}
    assert (run / "model.safetensors").read_bytes() == model


@pytest.mark.docker
def test_a_server_that_withholds_its_model_exits_once_with_status_1(project):
    project.settings = "server.rounds=1 preset=fedavg client.lr=1000"
    project.docker("compose", "up", "--detach")
    assert dict(zip(SERVICES, project.exits(), strict=True)) == dict.fromkeys(SERVICES, "0") | {"server": "1"}
    assert project.docker("logs", project.container("server")).stderr.count("listening on") == 1
    assert json.loads((project.folder / "runs/compose/summary.json").read_text())["withheld"]

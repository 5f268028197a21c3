"""fedtier-device, with nothing beside it but what it requires. `make small` names a real one in SMALL_VENV."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

import pytest

import fedtier
from fedtier.common.install import HEAVY
from tests.deployment.fleet import Deployment
from tests.installing import CHECKOUT, Environment, isolated, run, wheel_of
from tests.ward import rows_of, ward, write

FULL_INSTALL = "needs the full install"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    if real := os.environ.get("SMALL_VENV"):
        return Environment(Path(real))
    wheel = wheel_of(CHECKOUT / "device", tmp_path_factory.mktemp("wheel"), "--wheel")
    small = Environment(tmp_path_factory.mktemp("small") / "venv")
    small.install(wheel)
    (about,) = Distribution.discover(path=[str(wheel)])
    small.borrow(about.requires)
    return small


def start(fleet, name, command, cwd=None):
    with (fleet.folder / f"{name}.log").open("ab") as log:
        fleet.processes[name] = subprocess.Popen(map(str, command), stdout=log, stderr=log, cwd=cwd, env=isolated())


@pytest.mark.parametrize("arguments", ["--version", "--help", "client --help"])
def test_it_gives_its_version_and_its_help(small, arguments):
    assert run(small.fedtier, *arguments.split()).stdout.startswith(("fedtier 0.", "Usage: fedtier"))


def test_it_has_no_heavy_library(small):
    found = f"import importlib.util; print(*filter(importlib.util.find_spec, {(*HEAVY, 'ray')}))"
    assert run(small.python, "-c", found).stdout == "\n"


def test_a_small_and_a_full_device_train_on_digits_together_and_import_no_heavy_library(tmp_path, small):
    with Deployment(tmp_path, 1, 2, {"server.rounds": 3}) as fleet:
        fleet.start("server", "edge-0")
        start(
            fleet,
            "device-1",
            [sys.executable, "-X", "importtime", "-m", "fedtier", *fleet.arguments("device-1")],
            CHECKOUT,
        )
        start(fleet, "device-0", [small.fedtier, *fleet.arguments("device-0")])
        fleet.finish()
        assert fleet.model("device-0") == fleet.model() and fleet.summary()["metrics"]["accuracy"] > 0.8
        assert not fleet.summary()["missing"] and not fleet.summary()["verdicts"].get("failed")
    imported = set(re.findall(r"^import time:.*\| +(\w+)", fleet.log("device-1"), re.MULTILINE))
    assert "numpy" in imported and not imported & {*HEAVY, "ray"}


def test_it_trains_on_a_table_and_uses_the_model_as_a_full_install_does(tmp_path, small, cli):
    write("ward.csv", ward())
    settings = {"data.label": "state", "server.rounds": 5, "client.personalise": True}
    with Deployment(tmp_path, 0, 1, settings) as fleet:
        fleet.start("server")
        place = ["--state", tmp_path / "device-0", "--edge", fleet.address["server"]]
        start(fleet, "device-0", [small.fedtier, "client", *place, "--data", "ward.csv"])
        fleet.finish()
    expected = [row["prediction"] for row in rows_of(cli("predict", "run", "ward.csv").stdout)]
    predicted = rows_of(run(small.fedtier, "predict", "run", "ward.csv", cwd=tmp_path).stdout)
    assert [row["prediction"] for row in predicted] == expected and len(set(expected)) > 1
    scores = json.loads(run(small.fedtier, "evaluate", "device-0", "ward.csv", cwd=tmp_path).stdout)
    assert scores["accuracy"] == json.loads(cli("evaluate", "device-0", "ward.csv").stdout)["accuracy"]
    program = "import csv, fedtier; print(*fedtier.load('run').predict(list(csv.DictReader(open('ward.csv')))))"
    assert run(small.python, "-c", program, cwd=tmp_path).stdout.split() == expected


@pytest.mark.parametrize("command", ["simulate --out run", "server c.toml --out run", "edge"])
def test_another_command_asks_for_the_full_install_and_makes_nothing(tmp_path, small, command):
    said = run(small.fedtier, *command.split(), cwd=tmp_path, status=2).stderr
    assert said.startswith(f"error: `fedtier {command.split()[0]}` {FULL_INSTALL}") and not list(tmp_path.iterdir())


def test_a_model_of_ones_own_asks_for_the_full_install(tmp_path, small):
    (tmp_path / "mine.py").write_text("from torch import nn\n")
    (tmp_path / "c.toml").write_text("model.source = 'mine:net'\n")
    command = ["client", "c.toml", "--state", "s", "--edge", "127.0.0.1:1", "--insecure", "--partition", "0"]
    assert FULL_INSTALL in run(small.fedtier, *command, cwd=tmp_path, status=2).stderr


def test_each_name_of_the_package_is_there_or_asks_for_the_full_install(small):
    program = (
        "import fedtier\n"
        "for name in fedtier.__all__:\n"
        "    try: getattr(fedtier, name); print(name)\n"
        f"    except ImportError as error: assert {FULL_INSTALL!r} in str(error), error\n"
    )
    there = set(run(small.python, "-c", program).stdout.split())
    assert {"InputError", "RunError", "load"} <= there <= set(fedtier.__all__) - {"simulate", "compare", "Device"}

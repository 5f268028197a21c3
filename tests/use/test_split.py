import json
import shlex
from pathlib import Path

import pytest

from fedtier.common.config import load_settings
from fedtier.common.saved import load_saved
from tests.deployment.fleet import Deployment, free_port
from tests.use.ward import SETTINGS, configure, rows_of, succeed, train, ward, write


def assert_same_task(one, other):
    one, other = load_saved(Path(one)).task, load_saved(Path(other)).task
    assert (one.schema, one.classes, one.shape, one.white) == (other.schema, other.classes, other.shape, other.white)
    assert one.shares == pytest.approx(other.shares)


def test_every_row_is_in_one_file_and_nothing_is_overwritten(cli, metrics):
    succeed(cli, "split", "trial.toml", "--out", "parts", "--set", "preset=greedy", "--set", "client.lr=0.02")
    files = {file.as_posix(): rows_of(file.read_text()) for file in Path("parts").rglob("*.csv")}
    assert sorted(row["id"] for rows in files.values() for row in rows) == ward()["id"]
    assert {name: {row["bed"] for row in rows} for name, rows in files.items() if "devices" in name} == {
        "parts/devices/north/bed-1.csv": {"bed 1"},
        "parts/devices/north/BED-1-2.csv": {"BED/1"},
        "parts/devices/south/server-2.csv": {"server"},
        "parts/devices/south/device.csv": {"床"},
    }
    assert "exists" in cli("split", "trial.toml", "--out", "parts").stderr
    Path("parts").rename("moved")
    settings = load_settings(Path("moved/config.toml"))
    assert (settings.preset, settings.client.lr, settings.topology.edges) == ("greedy", 0.02, 2)
    succeed(cli, "simulate", "moved/config.toml", "--out", "again")
    assert_same_task("run", "again")


def test_a_built_in_source_is_split_into_arrays(cli):
    metrics = train(cli, {"data.source": "digits", "topology.devices": 3})
    succeed(cli, "split", "trial.toml", "--out", "parts")
    assert json.loads(succeed(cli, "evaluate", "run", "parts/test.npz").stdout) == metrics
    succeed(cli, "simulate", "parts/config.toml", "--out", "again")
    assert_same_task("run", "again")


def test_a_column_that_the_trial_left_out_stays_out(cli):
    Path("logs").mkdir()
    for name in "abc":
        write(f"logs/{name}.csv", ward(200) | ({"extra": ward(200)["pulse"]} if name == "a" else {}))
    train(cli, {"data.source": "logs", "data.label": "state"})
    succeed(cli, "split", "trial.toml", "--out", "parts")
    succeed(cli, "simulate", "parts/config.toml", "--out", "again")
    assert_same_task("run", "again")


def test_a_trial_with_no_public_rows_is_refused(cli):
    configure("c.toml", {"preset": "fedavg", "data.public": 0})
    result = cli("split", "c.toml", "--out", "parts")
    assert result.returncode == 2 and "data.public" in result.stderr and not Path("parts").exists()


def test_a_trial_of_an_own_model_is_deployed_and_a_device_then_predicts(cli, tmp_path):
    Path("ward_width.py").write_text("WIDTH = 8\n")
    Path("ward_net.py").write_text(
        "from torch import nn\nfrom ward_width import WIDTH\n"
        "def make(shape, outputs):\n"
        "    return nn.Sequential(nn.Linear(shape[0], WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))\n"
    )
    write("ward.csv", ward())
    settings = SETTINGS | {"model.source": "ward_net:make", "server.rounds": 2}
    configure("trial.toml", settings)
    script = succeed(cli, "split", "trial.toml", "--out", "parts").stdout
    train(cli, settings)
    for line in script.splitlines():
        if words := shlex.split(line, comments=True):
            succeed(cli, *words[1:])
    parts = tmp_path / "parts"
    assert sorted(file.name for file in parts.glob("*.py")) == ["ward_net.py", "ward_width.py"]
    config, nodes = parts / "config.toml", parts / "nodes"
    (parts / "devices").rename(tmp_path / "elsewhere")
    with Deployment(tmp_path, 0, 0) as fleet:
        server = fleet.address["server"]
        fleet.launch(
            "server", ["server", config, "--fleet", parts / "fleet", "--out", parts / "run", "--listen", server]
        )
        for site in (tmp_path / "elsewhere").iterdir():
            edge = f"127.0.0.1:{free_port()}"
            fleet.launch(
                site.name, ["edge", config, "--state", nodes / site.name, "--listen", edge, "--server", server]
            )
            for file in site.iterdir():
                fleet.launch(
                    file.stem, ["client", config, "--state", nodes / file.stem, "--edge", edge, "--data", file]
                )
        fleet.finish(*fleet.processes)
    assert_same_task("run", parts / "run")
    scored = json.loads(succeed(cli, "evaluate", nodes / "device", parts / "test.csv").stdout)
    assert scored == json.loads((parts / "run/summary.json").read_text())["metrics"]
    on_device, on_server = (succeed(cli, "predict", run, "ward.csv") for run in (nodes / "device", parts / "run"))
    assert on_device.stdout == on_server.stdout and len(rows_of(on_device.stdout)) == 600

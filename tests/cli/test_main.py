import sys
import tomllib
from pathlib import Path

import pytest

from tests.data.trials import counted, save

SERVER = ["server", "--insecure", "--listen", "127.0.0.1:1", "--live", "off"]


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = cli("--version")
    assert (done.returncode, done.stdout) == (0, f"fedtier {project['version']}\n")


@pytest.mark.parametrize("content", ["", "\ufeff\r\n", "# nothing\n[data]\n"])
@pytest.mark.parametrize("command", [["simulate"], ["compare"], ["split"], SERVER], ids=lambda words: words[0])
def test_an_empty_config_is_refused(cli, monkeypatch, command, content):
    monkeypatch.setattr("fedtier.cli.services._as_service", lambda: None)
    Path("ward.toml").write_text(content, encoding="utf-8")
    done = cli(*command, "ward.toml", "--out", "run", "--set", "server.rounds=1")
    assert done.returncode == 2 and "ward.toml holds no settings" in done.stderr and not Path("run").exists()


def test_every_command_that_trains_names_its_data_once(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("fedtier.cli.services._as_service", lambda: None)
    Path("c.toml").write_text("server.rounds = 1\ntopology.devices = 2\n")
    assert cli("simulate", "c.toml").stderr.count("data: the built-in digits\n") == 1
    compared = cli("compare", "c.toml", "--set", f"data.source={save('a.csv', counted(200))}", "--only", "fedavg")
    assert compared.stderr.count(f"data: {tmp_path / 'a.csv'}\n") == 1
    files = ["--set", "data.public=a.csv", "--set", f"data.test={save('b.csv', counted())}"]
    served = cli(*SERVER, "c.toml", *files, "--set", "client.budget=1", "--out", "run")  # refused before it listens
    assert f"data: the devices' own files, public rows from {tmp_path / 'a.csv'}, test rows from" in served.stderr


@pytest.mark.parametrize("allocate", ["numpy.empty(2**60, 'u1')", "torch.empty(2**58)", "bytearray(2**60)"])
@pytest.mark.parametrize("rows", [2, 32], ids=["in the trial step", "in a round"])
def test_running_out_of_memory_is_said_in_words(cli, monkeypatch, allocate, rows):
    monkeypatch.delitem(sys.modules, "greedy", raising=False)
    Path("greedy.py").write_text(
        "import numpy, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        f"        len(x) < {rows} or {allocate}\n"
        "        return super().forward(x.flatten(1))\n"
        "def net(shape, outputs): return Net(64, outputs)\n"
    )
    done = cli("simulate", "--set", "model.source=greedy:net", "--set", "topology.devices=2")
    assert done.returncode == 1 and "error: this machine ran out of memory" in done.stderr

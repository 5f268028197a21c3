import json
import signal
import subprocess
import sys

import pytest
import safetensors.torch

from tests.builders import FULL, assignments, history, model_bytes

SMALL = FULL | {"data.source": "digits", "data.public": 100, "topology.fraction": 0.5}


def test_with_no_arguments_skewed_digits_reach_93_percent(cli, tmp_path):
    done = cli("simulate")
    (out,) = (tmp_path / "runs").iterdir()
    accuracy = json.loads((out / "summary.json").read_text())["metrics"]["accuracy"]
    assert done.returncode == 0
    assert accuracy >= 0.93
    assert f"{accuracy:.1%}" in done.stdout
    assert "round 1/" in done.stderr
    assert "round 1/" not in done.stdout


def test_a_run_that_was_killed_resumes_to_the_same_bits(cli, tmp_path):
    arguments = ["simulate", *assignments(SMALL | {"preset": "default", "server.rounds": 20, "model.hidden": [16]})]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-m", "fedtier", *arguments, "--out", killed]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("round 2/"):
                process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (killed / "summary.json").exists()

    resumed = cli(*arguments, "--out", killed)
    assert resumed.returncode == cli(*arguments, "--out", whole).returncode == 0
    assert "round 1/" not in resumed.stderr
    assert model_bytes(killed) == model_bytes(whole)
    assert history(killed) == history(whole)


def test_the_cnn_trains(cli, tmp_path):
    assert cli("simulate", *assignments(SMALL | {"model.source": "cnn"}), "--out", "run").returncode == 0
    first, *_, last = history(tmp_path / "run")
    assert last["metrics"]["loss"] < first["metrics"]["loss"]


def test_a_users_model_is_found_beside_the_config(cli, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "beside_config.py").write_text(
        "import math\nfrom torch import nn\n\n"
        "def make(shape, outputs):\n    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))\n"
    )
    (tmp_path / "project" / "run.toml").write_text('[model]\nsource = "beside_config:make"\n')
    assert cli("simulate", "project/run.toml", *assignments(SMALL), "--out", "run").returncode == 0
    state = safetensors.torch.load_file(tmp_path / "run" / "model.safetensors")
    assert {name: tuple(t.shape) for name, t in state.items()} == {"1.weight": (10, 64), "1.bias": (10,)}


def refusal(cli, tmp_path, *arguments):
    done = cli("simulate", *arguments, "--out", "run")
    assert (done.returncode, done.stdout, done.stderr.count("error:")) == (2, "", 1)
    assert not (tmp_path / "run").exists()
    return done.stderr


def test_one_message_names_every_problem_and_its_place(cli, tmp_path):
    (tmp_path / "bad.toml").write_text('preset = "best"\n[server]\nruonds = 3\n[topology]\nedges = 9\ndevices = 2\n')
    message = refusal(cli, tmp_path, "bad.toml", "--set", "client.lr=-1", "--set", "server.keep=many", "--set", "seed")
    for part in [
        "6 problems",
        "bad.toml: preset = 'best'",
        "bad.toml: unknown key server.ruonds. Did you mean server.rounds?",
        "topology.edges = 9",
        "--set: client.lr = -1",
        "--set: server.keep = 'many'",
        "--set: 'seed' has no value",
    ]:
        assert part in message


@pytest.mark.parametrize(
    "settings",
    [
        ["client.lr=nan"],
        ["server.rounds=0"],
        ["server.rounds=true"],
        ["server.momentum=1"],
        ["server=3"],
        ["server.strategy=FedNothing"],
        ["client.steps=2", "client.epochs=2"],
        ["data.dirichlet=1", "data.labels=2"],
        ["data.source=digit"],
        ["data.public=5000"],
        ["data.labels=11"],
        ["topology.devices=5000"],
        ["model.source=no_such_module:make"],
        ["client.train=['head.*']"],
    ],
    ids=" ".join,
)
def test_a_bad_setting_is_named_and_leaves_no_run(cli, tmp_path, settings):
    message = refusal(cli, tmp_path, *(part for setting in settings for part in ("--set", setting)))
    assert all(setting.partition("=")[0] in message for setting in settings)


def test_a_misspelt_source_is_named_with_the_other_problems(cli, tmp_path):
    message = refusal(cli, tmp_path, "--set", "data.source=digit", "--set", "client.lr=-1")
    assert "client.lr" in message
    assert "data.source" in message


@pytest.mark.parametrize("content", [None, b"[server", b"\xff\xfe"], ids=["absent", "not TOML", "not UTF-8"])
def test_a_config_that_cannot_be_read_is_named(cli, tmp_path, content):
    if content:
        (tmp_path / "bad.toml").write_bytes(content)
    assert "bad.toml" in refusal(cli, tmp_path, "bad.toml")

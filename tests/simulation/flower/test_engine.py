import json
import os
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from tests.flower_runtime import environment, running

# While the file `stall` exists, a device that has seen the first round end says so and does not answer.
MODEL = """
import pathlib, sys, time
from torch import nn

HERE = pathlib.Path(__file__).parent

class Net(nn.Linear):
    def forward(self, x):
        on_ray = "default_worker" in sys.argv[0]
        if on_ray and (HERE / "stall").exists() and (HERE / "run/history.jsonl").exists():
            (HERE / "stalled").touch()
            while (HERE / "stall").exists():
                time.sleep(0.1)
        return super().forward(x.flatten(1))

def make(shape, outputs):
    return Net(64, outputs)
"""
CONFIG = "model.source = 'engine_net:make'\nserver.rounds = 3\ntopology = { edges = 2, devices = 4 }"


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def blobs(rows, seed):
    y = torch.arange(rows) % 2
    return TensorDataset(torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed)) + y[:, None], y)


def simulate(model, out, engine):
    settings = {"preset": "fedavg", "server.rounds": 2, "topology.edges": 2, "client.holdout": 0.3}
    train = [blobs(rows, rows) for rows in (10, 40, 70)]
    return fedtier.simulate(model, train, blobs(20, 0), settings=settings, out=out, engine=engine, progress=False)


def test_under_fedavg_the_engines_agree_to_rounding(tmp_path, capfd):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    before = dict(os.environ)
    flower = simulate(model, tmp_path / "flower", "flower")
    assert capfd.readouterr() == ("", "")
    assert not {key for key in os.environ.keys() - before.keys() if key.startswith(("FLWR", "RAY"))}
    local = simulate(model, tmp_path / "local", "local")
    torch.testing.assert_close(flower.state_dict(), local.state_dict())
    assert not torch.equal(flower.state_dict()["0.weight"], model[0].weight)
    assert flower.summary["bytes"] == local.summary["bytes"]
    ours, theirs = (result.summary["device_metrics"] for result in (local, flower))
    assert (theirs["loss"], theirs["unscored"]) == (pytest.approx(ours["loss"], rel=1e-4), ours["unscored"])


@pytest.mark.slow
def test_a_device_that_fails_ends_the_run_with_the_cause(tmp_path):
    here = os.getpid()

    class Homebound(nn.Linear):
        def forward(self, x):
            if os.getpid() != here:
                raise OSError("no licence file")
            return super().forward(x)

    with pytest.raises(fedtier.RunError, match=r"device-\d( and \d more)? failed: .*no licence file") as caught:
        simulate(Homebound(4, 2), tmp_path / "run", "flower")
    assert "Traceback" not in str(caught.value)


@pytest.mark.slow
def test_ctrl_c_ends_the_run_and_the_same_command_resumes(tmp_path):
    """With preset `default`, and a model of the user's."""
    for name, text in {"engine_net.py": MODEL, "c.toml": CONFIG}.items():
        (tmp_path / name).write_text(text)
    out = tmp_path / "run"
    command = [sys.executable, "-m", "fedtier", "simulate", tmp_path / "c.toml", "--out", out, "--engine", "flower"]
    options = {"env": environment(tmp_path / "home"), "text": True, "stderr": subprocess.PIPE}
    for twice in (True, False):
        (tmp_path / "stall").touch()
        (tmp_path / "stalled").unlink(missing_ok=True)
        with running(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as first:
            while not (tmp_path / "stalled").exists():
                assert first.poll() is None, first.stderr.read()
                time.sleep(0.1)
            os.killpg(first.pid, signal.SIGINT)
            assert any("Ctrl-C again" in line for line in first.stderr)
            while twice and first.poll() is None:
                time.sleep(0.5)
                os.kill(first.pid, signal.SIGINT)
            (tmp_path / "stall").unlink()
            _, said = first.communicate(timeout=60)
        assert first.returncode == (-signal.SIGINT if twice else 130), said
        assert "Traceback" not in said

    second = subprocess.run(command, timeout=300, **options)
    assert second.returncode == 0, second.stderr
    assert "1 of 3 rounds; resuming" in second.stderr
    assert [json.loads(line)["round"] for line in (out / "history.jsonl").read_text().splitlines()] == [1, 2, 3]
    local = fedtier.simulate(config=tmp_path / "c.toml", out=tmp_path / "local", progress=False)
    resumed = safetensors.torch.load_file(out / "model.safetensors")
    torch.testing.assert_close(resumed, local.state_dict(), atol=1e-3, rtol=0)


def test_without_ray_the_extra_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fedtier.InputError, match=r"fedtier\[flower\]"):
        simulate(nn.Linear(4, 2), tmp_path / "run", "flower")
    assert not (tmp_path / "run").exists()

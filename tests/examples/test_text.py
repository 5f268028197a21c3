"""examples/text, with the real pretrained model and a small made-up CSV."""

import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.deployment.fleet import free_port
from tests.flower_runtime import CHECKOUT, running
from tests.ward import succeed, write

WORDS = {
    "animal": ["dog", "cat", "horse", "sheep", "tiger", "rabbit", "goat", "wolf"],
    "computer, or part of one": ["laptop", "keyboard", "server", "compiler", "modem", "printer", "disk", "cpu"],
}
BEGINNINGS = ["a", "the old", "my new", "one very small", "that"]
SMALL = ["server.rounds=1", "edge.rounds=1", "client.steps=10", "client.batch=4", "server.baseline=false"]
ARGUMENTS = [word for setting in SMALL for word in ("--set", setting)]
ADAPTERS = 6 * 2 * 2 * 384 * 8  # layers × (query, value) × (down, up) × width × rank
TRAINED = ADAPTERS + 2 * 384 + 2  # and the head


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the example, with its data prepared for two devices."""
    pytest.importorskip("peft")
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        pytest.skip("the pretrained model is neither cached nor to be had")
    for file in (CHECKOUT / "examples/text").iterdir():
        if file.is_file():
            shutil.copy(file, tmp_path)
    rows = [(" ".join(words), label) for label in WORDS for words in itertools.product(BEGINNINGS, WORDS[label])]
    write(tmp_path / "rows.csv", dict(zip(["text", "label"], zip(*rows, strict=True), strict=True)))
    runpy.run_path(str(tmp_path / "prepare.py"))["prepare"](tmp_path / "rows.csv", devices=2)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("classifier", None)


def test_only_adapters_and_head_travel_and_real_processes_train_the_simulations_model(folder, cli):
    succeed(cli, "simulate", "text.toml", "--set", "topology.edges=1", *ARGUMENTS, "--out", "runs/simulated")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PORT": str(free_port()), "EDGES": "1"}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with running(["sh", "deploy.sh", *ARGUMENTS], **options) as fleet:
        output = fleet.communicate(timeout=300)[0]
        assert fleet.returncode == 0, output

    for run in ("simulated", "deployed"):
        summary = json.loads(Path("runs", run, "summary.json").read_text())
        assert summary["metrics"]["accuracy"] > 0.8 and summary["verdicts"] == {"kept": 2}
        assert summary["trained_parameters"] == TRAINED and summary["parameters"] > 22e6
        for link, messages in {"device_up": 2, "device_down": 2, "edge_up": 1, "edge_down": 1}.items():
            assert 0 < summary["bytes"][link] / messages < 4 * TRAINED + 2000, link  # float32, and the settings
    models = [safetensors.torch.load_file(f"runs/{run}/model.safetensors") for run in ("simulated", "nodes/device-1")]
    torch.testing.assert_close(*models, atol=1e-4, rtol=0)


def test_the_pooled_reference_learns(folder):
    assert runpy.run_path(str(folder / "pooled.py"))["pooled"](epochs=3)["test"] > 0.8

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fedtier
from tests.ward import rows_of, succeed, train, ward, write

onnxruntime = pytest.importorskip("onnxruntime")


def exported(cli, *flags):
    succeed(cli, "export", "run", "model.onnx", *flags)
    return onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


def test_onnx_takes_raw_columns_and_agrees_with_predict(cli, metrics):
    columns = ward(60)
    columns["kind"] = ["1.0", " 2.50", "+3", "?", "-999.0", "7"] * 10
    columns["diet"] = ["LOW  salt ", "SÜß (A+B)", "süß (aab)", "", "Su\u0308ß (a+b)"] * 12
    columns["pulse"][:3] = np.nan, 1e9, -999
    write("new.csv", columns)
    rows = rows_of(succeed(cli, "predict", "run", "new.csv", "--probabilities").stdout)
    feed = {name: np.array(columns[name], object) for name in ("kind", "diet")}
    feed |= {name: columns[name].astype(np.float64) for name in ("pulse", "sugar", "seen")}
    predicted, probabilities = exported(cli).run(["prediction", "probabilities"], feed)
    assert list(predicted) == [row["prediction"] for row in rows]
    assert probabilities[:, 0] == pytest.approx([float(row["probability_Ill"]) for row in rows], abs=1e-5)


def test_onnx_knows_codes_flags_names_and_each_columns_missing_values(cli):
    texts = {"code": ["0042", "042", "7"], "flag": ["true", "false"], "area": ["EU", "NA", "", "n.d.", "US"]}
    numbers = {"co": [1, 2, -200], "depth": [-200, -100, 0, 5]}
    write("a.csv", {name: (cells * 300)[:300] for name, cells in (texts | numbers | {"label": "ab"}).items()})
    train(cli, {"data.source": "a.csv", "data.public": 100, "data.missing": {"co": [-200], "area": ["n.d."]}}, "coded")
    new = {"code": ["0042", "042", "42", "07", "7.0"], "flag": ["1", "0", "TRUE", "1.0", "2"]}
    new |= {"area": ["NA", "na", "n.d.", "EU", ""], "co": [-200.0, 1, 2, 1, 1], "depth": [-200.0, 0, 5, 0, 0]}
    write("new.csv", new)
    rows = rows_of(succeed(cli, "predict", "coded", "new.csv", "--probabilities").stdout)
    succeed(cli, "export", "coded", "coded.onnx")
    feed = {name: np.array(cells, object if name in texts else np.float64) for name, cells in new.items()}
    (probabilities,) = onnxruntime.InferenceSession("coded.onnx").run(["probabilities"], feed)
    assert probabilities[:, 0] == pytest.approx([float(row["probability_a"]) for row in rows], abs=1e-5)


def test_an_own_model_of_arrays_is_exported_in_the_labels_units(cli):
    Path("wave_net.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def make(shape, outputs):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(24, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))\n"
        "class Branching(nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x if x.sum() > 0 else -x)\n"
        "def branching(shape, outputs):\n"
        "    return Branching(*make(shape, outputs))\n"
    )
    x = np.random.default_rng(0).normal(50, 5, (200, 2, 3, 4)).astype(np.float32)
    np.savez("waves.npz", x=x, label=x.sum((1, 2, 3)))
    train(cli, {"data.source": "waves.npz", "model.source": "wave_net:make", "topology.devices": 2})
    refused = cli("export", "run", "model.onnx", "--model", "wave_net:branching")
    assert refused.returncode == 2 and "cannot be exported" in refused.stderr and not Path("model.onnx").exists()
    expected = [float(row["prediction"]) for row in rows_of(succeed(cli, "predict", "run", "waves.npz").stdout)]
    assert exported(cli).run(None, {"input": x})[0] == pytest.approx(expected, abs=1e-3)


def test_a_cnn_is_exported_for_raw_pixels(cli):
    metrics = train(cli, {"data.source": "digits", "model.source": "cnn", "topology.devices": 2})
    succeed(cli, "split", "trial.toml", "--out", "parts")
    test = np.load("parts/test.npz")
    predicted = exported(cli).run(["prediction"], {"input": test["images"]})[0]
    assert (predicted == test["label"]).mean() == metrics["accuracy"]
    assert cli("export", "run", "run/model.safetensors").returncode == 2


def test_a_model_that_takes_bytes_is_exported_for_bytes(cli, monkeypatch):
    Path("byte_net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n"
        "    def __init__(self):\n        super().__init__(6, 2)\n"
        "    def forward(self, x):\n        return super().forward(x.flatten(1) / 255)\n"
    )
    monkeypatch.syspath_prepend(".")
    model, x = __import__("byte_net").Net(), torch.randint(256, (40, 2, 3), dtype=torch.uint8)
    rows = torch.utils.data.TensorDataset(x, (x[:, 0, 0] > 127).long())
    result = fedtier.simulate(model, [rows], rows, settings={"preset": "fedavg", "server.rounds": 1}, out="run")
    model.load_state_dict(result.state_dict())
    (found,) = exported(cli, "--model", "byte_net:Net").run(["probabilities"], {"input": x.numpy()})
    assert found == pytest.approx(model(x).softmax(1).detach().numpy(), abs=1e-5)


def test_onnx_runtime_is_not_loaded_before_its_telemetry_is_off(metrics, tmp_path):
    watched = (
        "import os, sys\n"
        "def watch(event, about):\n"
        "    if event == 'import' and about[0] == 'onnxruntime':\n"
        "        assert os.environ.get('ORT_DISABLE_TELEMETRY') == '1'\n"
        "sys.addaudithook(watch)\n"
        "from fedtier.cli.main import main\n"
        "main()"
    )
    (home := tmp_path / "home").mkdir()
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    command = [sys.executable, "-c", watched, "export", "run", "model.onnx"]
    subprocess.run(command, env=plain | {"HOME": str(home)}, check=True)
    assert not list(home.iterdir())

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import fedtier
from tests.ward import rows_of, succeed, train, write

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def pumps(cli):
    x = np.random.default_rng(0).normal(size=(2, 600))
    columns = {"x": x[0], "label": np.where(x.sum(0) > 1.5, "leak", "ok")}
    write("pumps.csv", columns)
    train(cli, {"data.source": "pumps.csv", "client.holdout": 0.5, "server.rounds": 5})
    return columns


def test_a_threshold_decides_alike_in_predict_evaluate_load_and_onnx(cli, pumps):
    rows = rows_of(succeed(cli, "predict", "run", "pumps.csv", "--probabilities", "--threshold", 0.25).stdout)
    chances, leaks = np.array([float(row["probability_leak"]) for row in rows]), pumps["label"] == "leak"
    predicted = [row["prediction"] for row in rows]
    assert predicted == list(np.where(chances >= 0.25, "leak", "ok")) and len(set(predicted)) == 2
    assert fedtier.load("run", threshold=0.25).predict([{"x": x} for x in pumps["x"]]) == predicted
    found = json.loads(succeed(cli, "evaluate", "run", "pumps.csv", "--threshold", 0.25).stdout)
    assert found["recall"]["leak"] == pytest.approx((chances[leaks] >= 0.25).mean())
    assert found["roc_auc"] == pytest.approx(roc_auc_score(leaks, chances), abs=1e-4)
    assert found["pr_auc"] == pytest.approx(average_precision_score(leaks, chances), abs=1e-4)
    succeed(cli, "export", "run", "model.onnx", "--threshold", 0.25)
    assert list(onnxruntime.InferenceSession("model.onnx").run(None, {"x": pumps["x"]})[0]) == predicted
    on_devices = json.loads(Path("run/summary.json").read_text())["device_metrics"]
    assert "accuracy" in on_devices and "roc_auc" not in on_devices  # so few rows a device cannot tell it


@pytest.mark.parametrize("threshold", ["1.5", "-1", "nan"])
def test_a_threshold_must_be_a_probability(cli, pumps, threshold):
    result = cli("predict", "run", "pumps.csv", "--threshold", threshold)
    assert (result.returncode, result.stdout) == (2, "") and "from 0 to 1" in result.stderr

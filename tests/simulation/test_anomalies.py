"""`data.task = "anomaly"`, from `init` to the alarms."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn

import fedtier
from fedtier.common.config.presets import PRESETS
from fedtier.common.model.saved import load_saved
from fedtier.onboarding.split import CONFIG
from tests.ward import configure, rows_of, succeed, train, write

QUICK = {"data.source": "pumps.csv", "data.task": "anomaly", "data.device": "pump", "server.rounds": 3}


def pumps(rows=1500, seed=0, names=("ok", "leak")):
    """Pressure follows flow, except in a leak. No single column shows that, and pump `c` is three times as noisy."""
    rng = np.random.default_rng(seed)
    pump, flow, leak = np.resize(["a", "b", "c"], rows), rng.normal(size=rows), rng.random(rows) < 0.02
    noise = rng.normal(size=rows) * np.where(pump == "c", 0.3, 0.1)
    pressure = np.where(leak, flow - 2 * np.sign(flow), flow + noise)
    return {"pump": pump, "flow": flow.round(3), "pressure": pressure.round(3), "label": np.array(names)[leak * 1]}


def without(columns, name):
    return {key: values for key, values in columns.items() if key != name}


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def test_init_needs_no_label_and_the_alarms_agree_in_predict_evaluate_load_and_onnx(cli):
    write("pumps.csv", without(pumps(), "label"))
    config = succeed(cli, "init", "pumps.csv", "--device", "pump", "--set", "data.task=anomaly").stdout
    assert "label =" not in config and "adamw" not in config
    Path("pumps.toml").write_text(config)
    said = succeed(
        cli, "simulate", "pumps.toml", "--set", "server.rounds=4", "--set", "data.alarms=0.1", "--out", "run"
    )
    assert "threshold" in said.stdout and "roc_auc" not in summary()["metrics"]

    write("new.csv", new := pumps(seed=1))
    rows = rows_of(succeed(cli, "predict", "run", "new.csv").stdout)
    scores, alarms = np.array([float(row["score"]) for row in rows]), [int(row["prediction"]) for row in rows]
    assert alarms == list(scores >= summary()["threshold"]) and np.mean(alarms) == pytest.approx(0.1, abs=0.04)
    found, leaks = json.loads(succeed(cli, "evaluate", "run", "new.csv").stdout), new["label"] == "leak"
    assert found["roc_auc"] == pytest.approx(roc_auc_score(leaks, scores)) and found["roc_auc"] > 0.98
    assert found["pr_auc"] == pytest.approx(average_precision_score(leaks, scores))
    assert found["false_alarms"] == pytest.approx(np.mean(alarms, where=~leaks))
    assert {row["prediction"] for row in rows_of(cli("predict", "run", "new.csv", "--threshold", 1e9).stdout)} == {"0"}

    feed = {name: new[name] for name in ("flow", "pressure")}
    given = [dict(zip(feed, values, strict=True)) for values in zip(*feed.values(), strict=True)]
    assert fedtier.load("run").predict(given) == alarms
    assert fedtier.load("run").scores(given) == pytest.approx(scores, abs=1e-5)
    onnxruntime = pytest.importorskip("onnxruntime")
    succeed(cli, "export", "run", "model.onnx")
    predicted, exported = onnxruntime.InferenceSession("model.onnx").run(["prediction", "score"], feed)
    assert list(predicted) == alarms and exported == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("more", [{}, {"data.public": 0}, {"data.window": 4, "data.time": "time"}])
def test_a_label_changes_nothing_but_the_metrics(cli, more):
    columns, models = pumps(900, names=("running", "broken")) | {"time": np.arange(900) // 3}, []
    for number, table in enumerate([columns, without(columns, "label")]):
        write("pumps.csv", table if "data.time" in more else without(table, "time"))
        metrics = train(cli, QUICK | more, out := f"run-{number}")
        assert metrics.get("roc_auc", 1) > 0.8 and ("roc_auc" in metrics) == (number == 0)
        saved = load_saved(Path(out))
        models.append((saved.threshold, {name: tensor.tolist() for name, tensor in saved.tensors.items()}))
    assert models[0] == models[1]
    assert "Precision against recall" in Path("run-0/report.html").read_text()


def test_each_device_has_its_own_threshold_and_test_rows_set_none(cli):
    write("pumps.csv", pumps(6000))
    found = []
    for seed in (1, 2):
        write("test.csv", pumps(3000, seed))
        metrics = train(cli, QUICK | {"data.test": "test.csv", "data.alarms": 0.1}, f"run-{seed}")
        assert metrics["false_alarms"] == pytest.approx(0.08, abs=0.025) and metrics["detected"] > 0.9
        found.append((summary(f"run-{seed}")["threshold"], summary(f"run-{seed}")["device_thresholds"]))
    assert found[0] == found[1] and found[0][1]["c"] > found[0][0] > found[0][1]["a"]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_learns_what_is_normal(cli, preset):
    write("pumps.csv", pumps())
    metrics = train(cli, QUICK | {"preset": preset, "topology.edges": 1, "server.rounds": 2})
    assert metrics["roc_auc"] > 0.95 and "withheld" not in summary()


def test_a_model_of_your_own_is_an_autoencoder(cli):
    write("pumps.csv", columns := pumps())
    module = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 2))
    result = fedtier.simulate(module, settings=QUICK, out="run", progress=False)
    assert result.summary["metrics"]["roc_auc"] > 0.95
    assert fedtier.load("run", module).predict([{"flow": 2, "pressure": -2}, {"flow": 0, "pressure": 0}]) == [1, 0]
    with pytest.raises(fedtier.InputError, match="as many outputs as inputs"):
        fedtier.simulate(nn.Linear(len(columns) - 2, 1), settings=QUICK, out="other", progress=False)


def test_data_alarms_sets_the_threshold_for_two_classes(cli):
    x = np.random.default_rng(0).normal(size=(2, 5000))
    write("rows.csv", {"x": x[0], "label": np.where(x.sum(0) > 2, "leak", "ok")})
    metrics = train(cli, {"data.source": "rows.csv", "data.alarms": 0.05})
    assert metrics["false_alarms"] == pytest.approx(0.05, abs=0.025) == 1 - metrics["recall"]["ok"]
    assert summary()["positive"] == "leak" and load_saved(Path("run")).threshold == summary()["threshold"]
    assert "Precision against recall" in Path("run/report.html").read_text()


def test_compare_goes_by_the_roc_auc(cli):
    write("pumps.csv", pumps())
    configure("trial.toml", QUICK)
    said = succeed(cli, "compare", "trial.toml", "--seeds", 1, "--only", "default,no-public,pooled,local-only").stdout
    assert "By site: ROC AUC" in said


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.label": "lable"}, "no column 'lable'"),
        ({"data.horizon": 1}, "data.horizon cannot apply"),
        ({"client.holdout": 0.0, "data.public": 0}, "needs rows that are not trained on"),
        ({"data.task": "regression", "data.label": "flow", "data.alarms": 0.1}, "data.alarms needs two classes"),
    ],
)
def test_settings_that_cannot_give_alarms_are_refused(cli, settings, cause):
    write("pumps.csv", pumps(300))
    configure("trial.toml", QUICK | settings)
    result = cli("simulate", "trial.toml")
    assert result.returncode == 2 and cause in result.stderr


def test_windows_go_from_split_to_a_simulation_with_no_shared_row_and_to_onnx(cli):
    write(
        "pumps.csv",
        columns := pumps(900, names=("running", "broken")) | {"time": 1_700_000_000 + 3600 * (np.arange(900) // 3)},
    )
    configure("trial.toml", QUICK | {"data.window": 4})
    succeed(cli, "split", "trial.toml", "--out", "parts")
    succeed(cli, "simulate", Path("parts", CONFIG), "--out", "run")
    rows = rows_of(succeed(cli, "predict", "run", "pumps.csv").stdout)
    assert roc_auc_score(columns["label"] == "broken", [float(row["score"]) for row in rows]) > 0.9
    assert json.loads(succeed(cli, "evaluate", "run", "pumps.csv").stdout)["roc_auc"] > 0.9
    pytest.importorskip("onnxruntime")
    assert "checked against ONNX Runtime" in succeed(cli, "export", "run", "model.onnx").stdout


def test_a_frequent_fault_that_keeps_the_sensors_correlations_still_stands_out(cli):
    rng = np.random.default_rng(0)
    fault = rng.random(3000) < 0.08
    load = np.where(fault, rng.normal(5, 0.1, 3000), rng.normal(size=3000))
    sensors = {f"s{n}": (load + rng.normal(size=3000) * np.where(fault, 0.05, 0.3)).round(3) for n in range(12)}
    write("pumps.csv", sensors | {"pump": np.resize(["a", "b", "c"], 3000), "label": fault * 1})
    assert train(cli, QUICK | {"server.rounds": 10})["roc_auc"] > 0.95


def test_one_devices_lasting_fault_does_not_blind_the_fleets_threshold(cli):
    columns = without(pumps(4000), "label") | {"pump": np.resize(list("abcde"), 4000)}
    broken = (columns["pump"] == "b") & (np.arange(4000) % 4 == 0)
    write("pumps.csv", columns | {"pressure": columns["pressure"] + 40 * broken * np.cos(np.arange(4000))})
    configure("pumps.toml", QUICK | {"data.alarms": 0.04, "data.public": 0, "server.rounds": 6})
    said = succeed(cli, "simulate", "pumps.toml", "--out", "run")
    assert "the held-out rows of b score far higher" in said.stderr
    assert fedtier.load("run").predict([{"flow": 0, "pressure": 0}, {"flow": 1, "pressure": -2}]) == [0, 1]


def test_devices_with_wrong_labels_do_not_set_the_threshold_of_two_classes(cli):
    rng = np.random.default_rng(0)
    x, pump = rng.normal(size=(4000, 2)).round(3), np.resize(list("abcdefgh"), 4000)
    fault = x.sum(1) + 0.3 * rng.normal(size=4000) > 0
    write("sound.csv", {"u": x[:600, 0], "v": x[:600, 1], "label": fault[:600]})
    swapped = fault ^ np.isin(pump, ["a", "b"])
    write("pumps.csv", {"pump": pump[600:], "u": x[600:, 0], "v": x[600:, 1], "label": swapped[600:]})
    settings = {"data.source": "pumps.csv", "data.device": "pump", "data.public": "sound.csv", "data.test": 0}
    train(cli, settings | {"data.alarms": 0.05, "server.rounds": 6, "topology.edges": 0})
    assert summary()["suspects"] == ["a", "b"]
    found = json.loads(succeed(cli, "evaluate", "run", "sound.csv").stdout)
    assert found["false_alarms"] == pytest.approx(0.05, abs=0.04) and found["detected"] > 0.7

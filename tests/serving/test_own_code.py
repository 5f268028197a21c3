"""`predict`, `evaluate`, `export` and `model.start` on runs under a user's task or loader."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

import fedtier
from fedtier.common.model.saved import load_saved
from tests.builders import blobs
from tests.ward import SETTINGS, configure, rows_of, succeed, train, ward, write

CODE = """
import torch
from torch.nn.functional import cross_entropy

import fedtier


def pairs(path):
    x, y = torch.load(path)
    return list(zip(x, y))


def inputs(path):
    return list(torch.load(path)[0])


def dicts(path):
    return [{"x": x, "y": y, "note": "text"} for x, y in pairs(path)]


def linear():
    return torch.nn.Linear(4, 3)


def wide(shape, outputs):
    return torch.nn.Linear(shape[0], outputs + 1)


class Smooth(fedtier.Task):
    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1], reduction="none", label_smoothing=0.1)

    def metrics(self, model, batch):
        return {"hits": model(batch[0]).argmax(1) == batch[1]}


class ByName(fedtier.Task):
    def loss(self, model, batch):
        return cross_entropy(model(batch["x"]), batch["y"], reduction="none")
"""
FILES = {"data.source": "train.pt", "data.test": "test.pt", "data.public": 40, "topology.devices": 2}
SMOOTH, PAIRS = {"data.task": "served:Smooth"}, {"data.loader": "served:pairs"}
DICTS = FILES | {"data.task": "served:ByName", "data.loader": "served:dicts", "model.source": "served:linear"}


@pytest.fixture(autouse=True)
def files(cli):
    Path("served.py").write_text(CODE)
    torch.save(blobs(150).tensors, "train.pt")
    torch.save(blobs(45, 2).tensors, "test.pt")
    write("ward.csv", ward())
    yield
    sys.modules.pop("served", None)


def refusal(cli, *arguments):
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def evaluated(cli, *arguments):
    return json.loads(succeed(cli, "evaluate", "run", *arguments).stdout)


@pytest.mark.parametrize("task", [{}, SMOOTH], ids=["built in", "own"])
def test_pairs_from_a_loader_are_predicted_with_or_without_labels(cli, task):
    metrics, (x, y) = train(cli, FILES | PAIRS | task), torch.load("test.pt")
    options = ["--task", "served:Smooth"] * bool(task)
    assert evaluated(cli, "test.pt", "--loader", "served:pairs", *options) == metrics
    predicted = fedtier.load("run").predict(x)
    assert (torch.tensor(predicted) == y).double().mean() == pytest.approx(metrics["hits" if task else "accuracy"])
    for loader in ("served:pairs", "served:inputs"):
        rows = rows_of(succeed(cli, "predict", "run", "test.pt", "--loader", loader, "--probabilities").stdout)
        assert [(int(row["row"]), int(row["prediction"])) for row in rows] == list(enumerate(predicted))
        assert sum(float(rows[0][f"probability_{n}"]) for n in range(3)) == pytest.approx(1)
    for command in (["predict"], ["evaluate", *options]):
        assert "absent.pt" in refusal(cli, *command, "run", "absent.pt", "--loader", "served:pairs")
        refusal(cli, *command, "run", "test.pt", "--loader", "served:dicts")


def test_a_table_under_a_task_is_predicted_and_exported_if_the_model_scores_each_class(cli):
    pytest.importorskip("onnxruntime")
    train(cli, SETTINGS | SMOOTH)
    rows = rows_of(succeed(cli, "predict", "run", "ward.csv").stdout)
    hits = sum(row["prediction"] == row["state"] for row in rows) / len(rows)
    assert evaluated(cli, "ward.csv", "--task", "served:Smooth")["hits"] == pytest.approx(hits)
    assert fedtier.load("run").predict(rows) == [row["prediction"] for row in rows]
    assert succeed(cli, "export", "run", "model.onnx") and Path("model.onnx").exists()
    train(cli, SETTINGS | SMOOTH | {"model.source": "served:wide"}, "wide")
    for arguments in (("predict", "wide", "ward.csv"), ("export", "wide", "wide.onnx")):
        assert "a task of your own" in refusal(cli, *arguments)
    assert len(fedtier.load("wide").predict(rows[:1])[0]) == 3


def test_the_model_file_names_no_code_and_rows_that_are_no_pairs_are_only_evaluated(cli):
    metrics = train(cli, DICTS)
    for arguments in (("predict", "run", "test.pt"), ("export", "run", "model.onnx")):
        assert "fedtier.load(RUN).module" in refusal(cli, *arguments)
    Path("run/code.json").unlink()
    options = ["--task", "served:ByName", "--loader", "served:dicts", "--model", "served:linear"]
    for given in (0, 2, 4):
        assert options[given] in refusal(cli, "evaluate", "run", "test.pt", *options[:given])
    assert evaluated(cli, "test.pt", *options) == pytest.approx(metrics)


@pytest.mark.parametrize("settings", [DICTS, FILES | PAIRS, FILES | PAIRS | SMOOTH], ids=["dicts", "pairs", "both"])
def test_a_run_is_evaluated_from_anywhere_through_the_code_that_it_has_noted(cli, monkeypatch, settings):
    metrics, home = train(cli, settings), Path.cwd()
    monkeypatch.chdir("run")
    del sys.modules["served"]
    sys.path.remove(str(home))
    assert json.loads(succeed(cli, "evaluate", ".", "../test.pt").stdout) == metrics


STARTS = {"table": SETTINGS, "table, task": SETTINGS | SMOOTH, "pairs": FILES | PAIRS, "dicts": DICTS}


@pytest.mark.parametrize("first", STARTS)
def test_a_run_starts_from_one_on_the_same_inputs_and_refuses_others(cli, first):
    train(cli, STARTS[first])
    for second, settings in STARTS.items():
        later = {key: value for key, value in settings.items() if key != "model.source"}
        configure(
            "later.toml", later | {"model.start": "run", "preset": "fedavg", "server.rounds": 1, "client.lr": 1e-12}
        )
        command = ("simulate", "later.toml", "--out", f"from {first} to {second}")
        if ("table" in first) == ("table" in second) and (first, second) != ("pairs", "dicts"):
            succeed(cli, *command)
            torch.testing.assert_close(load_saved(Path(command[-1])).tensors, load_saved(Path("run")).tensors)
        else:
            assert re.search("model.start|do not fit the model|Give your own model", refusal(cli, *command))

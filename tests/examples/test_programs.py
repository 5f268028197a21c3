"""The examples that are one file each, at a small size."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import history
from tests.test_manual import blocks

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize(
    ("name", "rows", "rounds", "metric", "least", "methods"),
    [
        ("segmentation", 8, 3, "dice", 0.6, ["fedavgm", "default"]),  # marking every pixel gets 0.2
        ("multi_label", 100, 3, "f1", 0.65, ["fedavgm", "default"]),  # naming every digit gets 0.5
        ("next_token", 200, 4, "accuracy", 0.2, ["fedavgm", "default"]),  # a space gets 0.15
    ],
)
def test_a_task_is_learnt(name, rows, rounds, metric, least, methods):
    program = example(name)
    settings = program["SETTINGS"] | {"server.rounds": rounds, "client.steps": 8, "server.baseline": False}
    found = program["main"](rows, settings, only=methods)
    assert all(found[method][metric] > least for method in methods), found


def test_ordinary_clients_learn_under_two_edges_with_compressed_updates_and_their_own_metrics():
    result = example("flower_client")["main"](rounds=3)
    summary = result.summary
    assert result.metrics["accuracy"] > 0.85 and summary["client_metrics"]["train_accuracy"] > 0.8
    assert {node["edge"] for node in summary["nodes"].values() if "edge" in node} == {"edge-0", "edge-1"}
    assert summary["bytes"]["device_up"] < summary["verdicts"]["kept"] * summary["parameters"]  # a quarter of float32


def test_tensorboard_gets_every_round():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    lines = history(example("log_to_tensorboard")["main"](rounds=2).out)
    logged = events.EventAccumulator("runs/tensorboard").Reload()
    for tag, values in {
        "train/loss": [line["train_loss"] for line in lines],
        "test/accuracy": [line["metrics"]["accuracy"] for line in lines],
    }.items():
        assert {event.step: event.value for event in logged.Scalars(tag)} == pytest.approx({1: values[0], 2: values[1]})


@pytest.mark.skipif(sys.platform == "win32", reason="the example asks POSIX for its peak memory")
def test_a_lazy_dataset_of_20_gb_trains_in_under_1_gb():
    # A process begins with its parent's peak, so a small shell stands between this one and the example.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, ROOT / "examples/lazy_dataset.py", "400"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    read, whole, peak, accuracy = map(float, re.findall(r"[\d.]+", output))
    assert whole == 20 and 1 < read < 2 and peak < 1000 and accuracy > 0.9, output


def test_the_manuals_first_program_learns_and_its_later_calls_run():
    names, programs = {}, [code for kind, code in blocks(ROOT / "docs/own-code.md") if kind == "python"]
    for program in programs:
        if "clients=" not in program:  # flower_client.py is the whole program for that one
            exec(program, names)
    assert names["result"].metrics["all_right"] > 0.8 and len(names["entries"]) == 4

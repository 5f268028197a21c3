import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common.task.examples import Examples
from fedtier.common.task.schema import Feature, Schema
from fedtier.common.task.spec import TaskSpec
from fedtier.server.odd_inputs import fault_in
from tests.builders import assignments, blobs
from tests.data.trials import save

FILES = {"data.source": "devices.csv", "data.public": "public.csv", "data.test": "test.csv", "topology.devices": 2}


def rows(seed, count=300):
    """The pulse decides the label."""
    rng = np.random.default_rng(seed)
    pulse = rng.normal(80, 10, count)
    return {"pulse": pulse, "noise": rng.normal(size=count), "label": np.where(pulse > 80, "high", "low")}


@pytest.fixture
def advice(cli):
    """Why the model is withheld. Each change takes a file's columns, and gives those that differ."""

    def run(settings=(), everywhere=dict, **changes):
        for seed, name in enumerate(("devices", "public", "test")):
            columns = rows(seed) | everywhere(rows(seed))
            save(f"{name}.csv", columns | changes.get(name, dict)(columns))
        done = cli("simulate", "--out", "run", *assignments(FILES | {"server.rounds": 4} | dict(settings)))
        withheld = json.loads(Path("run/summary.json").read_text())["withheld"]
        assert withheld in done.stderr
        return withheld

    return run


def times(factor):
    return lambda columns: {"pulse": factor * columns["pulse"]}


def flipped(columns):
    return {"label": np.where(columns["label"] == "low", "high", "low")}


def amounts(columns):
    return {"label": columns["pulse"] / 3}


@pytest.mark.parametrize("preset", ["default", "fedavg"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"everywhere": lambda c: {"pulse": 0 * c["pulse"], "noise": 0 * c["pulse"]}}, "inputs are the same"),
        ({"everywhere": times(0)}, "stuck sensor, as there is no change in column 'pulse'"),
        ({"everywhere": lambda c: {"label": np.roll(c["label"], 1)}}, "label may be unrelated to the inputs"),
    ],
    ids=["all constant", "stuck", "unrelated"],
)
def test_rows_that_teach_nothing_are_not_blamed_on_the_rate(advice, preset, changes, expected):
    found = advice({"preset": preset}, **changes)
    assert expected in found and "client.lr" not in found


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"devices": times(60)}, "Column 'pulse' is clipped in most of the devices' rows"),
        (
            {"devices": lambda c: {"pulse": c["pulse"] - 60}},
            "Column 'pulse' has another scale in the devices' rows than in the public rows",
        ),
        ({"devices": flipped}, "Look for a device with faulty data"),
        (
            {"everywhere": amounts, "devices": lambda c: {"label": np.where(np.arange(300) % 40, c["label"], 1e7)}},
            "The label has outliers in the devices' rows",
        ),
    ],
    ids=["clipped", "units", "flipped", "wild label"],
)
def test_faults_in_the_devices_rows_are_not_blamed_on_the_rate(advice, changes, expected):
    found = advice({"preset": "fedavg"}, **changes)
    assert expected in found and "client.lr" not in found


def test_updates_that_were_all_turned_down_point_to_the_devices_data(advice):
    found = advice({"preset": "fedavg", "server.screen": True}, devices=flipped)
    assert "updates were rejected or not sent" in found and "client.lr" not in found


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"client.lr": 1e6}, "Lower client.lr"),
        ({"client.lr": 30.0}, "Lower client.lr"),
        ({"client.lr": 1e-9}, "Raise client.lr"),
        ({"client.lr": 1e-4, "client.steps": 2}, "still falling. Raise server.rounds"),
    ],
)
def test_on_sound_rows_the_advice_is_about_the_training(advice, settings, expected):
    found = advice({"preset": "fedavg"} | settings)
    assert expected in found and ("client.lr" in found) == ("client.lr" in expected)


def test_a_good_start_that_was_ruined_points_to_the_devices_data(advice, cli):
    save("good.csv", rows(9, 600))
    assert not cli(
        "simulate", "--out", "good", *assignments({"data.source": "good.csv", "server.rounds": 3})
    ).returncode
    found = advice({"preset": "fedavg", "model.start": "good"}, devices=flipped)
    assert "clearly worse" in found and "faulty data" in found and "client.lr" not in found


def test_blank_images_are_named(cli):
    images = np.zeros((300, 8, 8), np.uint8)
    images[::50] = 255
    np.savez("blank.npz", images=images, label=np.arange(300) % 3)
    done = cli("simulate", *assignments({"data.source": "blank.npz", "server.rounds": 1, "topology.devices": 2}))
    assert "Look for blank images" in done.stderr and "client.lr" not in done.stderr


def test_a_dataset_with_huge_inputs_is_to_be_scaled(tmp_path):
    def huge(count, seed):
        x, y = blobs(count, seed).tensors
        return TensorDataset(1e4 * x, y.float())

    model, settings = torch.nn.Linear(4, 1), {"preset": "fedavg", "server.rounds": 1, "topology.devices": 2}
    result = fedtier.simulate(model, huge(90, 0), huge(60, 1), settings=settings, out=tmp_path, progress=False)
    assert "Scale them to a spread of about 1" in result.summary["withheld"]


def test_a_public_outlier_that_sets_a_columns_scale_is_named():
    x = torch.stack([torch.linspace(-0.001, 0.001, 100), torch.linspace(-1, 1, 100)], 1)
    spec = TaskSpec((2,), ("a", "b"), schema=Schema(features=(Feature("pulse", "number"), Feature("b", "number"))))
    samples = {"public rows": Examples(x, torch.arange(100) % 2)}
    assert fault_in(samples, spec) is None
    x[0, 0] = 8
    assert "Column 'pulse' has outliers in the public rows" in fault_in(samples, spec)


def test_clients_that_fail_are_not_blamed_on_the_rate(tmp_path):
    class Broken:
        def fit(self, parameters, config):
            raise OSError

    model, settings = torch.nn.Linear(4, 3), {"preset": "fedavg", "server.rounds": 1}
    result = fedtier.simulate(model, test=blobs(60), clients=[Broken()], settings=settings, out=tmp_path)
    assert result.summary["withheld"].endswith("Most devices could not train. Their logs say why")

"""The examples that are Flower apps, under `flwr run`."""

import re

import pytest

from tests.flower_runtime import CHECKOUT, superlink


@pytest.fixture(scope="module")
def flwr_run(tmp_path_factory):
    with superlink(tmp_path_factory.mktemp("superlink")) as run:
        yield run


def test_ordinary_clients_learn_under_the_server_strategy(flwr_run):
    output = flwr_run(CHECKOUT / "examples/flower_app")
    accuracy = re.search(r"test accuracy: ([\d.]+)", output)
    assert accuracy, output
    assert float(accuracy[1]) > 0.8
    assert re.search(r"last round's verdicts: .*'kept': [12]", output)


def test_devices_learn_under_flowers_own_fedavg(flwr_run):
    output = flwr_run(CHECKOUT / "examples/flower_device", "--run-config", "rounds=2")
    accuracies = [float(found) for found in re.findall(r"round \d: test accuracy ([\d.]+)", output)]
    assert len(accuracies) == 3 and accuracies[0] < 0.3 and accuracies[2] > 0.8, output

import pytest

from fedtier.common.config.loading import load_settings
from fedtier.common.config.presets import PRESETS
from fedtier.common.errors import InputError
from fedtier.simulation.compare.baselines import sample
from fedtier.simulation.compare.entries import METHODS, departures, federated

SCHEDULE = {"server.rounds": 3, "client.lr": 0.1, "topology.edges": 2}


def test_each_entry_is_what_simulate_would_run_with_that_preset():
    entries = federated(load_settings(None, SCHEDULE | {"preset": "lean"}))
    expected = {name: load_settings(None, SCHEDULE | {"preset": name}) for name in PRESETS}
    expected["fedavgm"] = load_settings(None, SCHEDULE | {"preset": "fedavg", "server.momentum": 0.7})
    expected["no-public"] = load_settings(None, SCHEDULE | {"data.public": 0})
    assert entries == expected


def test_a_users_own_method_is_an_entry_and_leaves_the_others_as_they_are():
    own = load_settings(None, SCHEDULE | {"client.budget": 3000, "server.strategy": "FedMedian", "edge.steps": 1})
    assert federated(own) == federated(load_settings(None, SCHEDULE)) | {"config": own}


def test_a_sample_of_devices_does_not_depend_on_their_order():
    names = [f"device-{number}" for number in range(1000)]
    drawn = sample(names, 20)
    assert len(drawn) == 20 and drawn != names[:20] and drawn == sample(reversed(names), 20)[::-1]


def test_fedavgm_as_a_preset_is_told_the_settings_of_that_entry():
    entry = METHODS["fedavgm"]
    with pytest.raises(InputError, match=f"preset {entry['preset']} with server.momentum = {entry['server.momentum']}"):
        load_settings(None, {"preset": "fedavgm"})


def test_an_entry_is_the_preset_as_it_runs_under_the_users_optimiser():
    settings = load_settings(None, {"client.optimizer": "adamw"})
    assert federated(settings)["default"] == settings
    assert departures(settings) == []

import pytest

from fedtier.common.config.loading import load_settings
from fedtier.common.config.presets import PRESETS
from fedtier.common.errors import InputError
from fedtier.simulation.compare.baselines import sample
from fedtier.simulation.compare.entries import METHODS, chosen, departures, epsilons_in, federated, with_epsilon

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


def test_epsilons_are_read_from_text_or_numbers_and_sorted():
    assert epsilons_in(["8, 1", "3,1.0"]) == epsilons_in((3, 8, 1)) == epsilons_in("1,3,8") == [1, 3, 8]
    assert (epsilons_in(0.5), epsilons_in(None)) == ([0.5], [])


def test_an_epsilon_entry_is_the_config_with_that_budget_and_brings_its_references():
    settings = load_settings(None, SCHEDULE)
    assert federated(settings, [0.5])["epsilon-0.5"] == load_settings(None, SCHEDULE | {"privacy.epsilon": 0.5})
    assert chosen(settings, ["pooled"], [1, 3]) == ["default", "epsilon-1", "epsilon-3", "pooled", "public-only"]


def test_a_private_config_leaves_the_presets_as_they_are_and_has_a_twin_without_privacy():
    own = SCHEDULE | {"server.momentum": 0.1}
    entries = federated(private := load_settings(None, own | {"privacy.epsilon": 2}))
    assert [name for name, entry in entries.items() if entry.privacy.is_on] == ["config"]
    assert (entries["config"], entries["non-private"]) == (private, load_settings(None, own))
    assert "non-private" not in federated(load_settings(None, SCHEDULE | {"privacy.epsilon": 2}))


@pytest.mark.parametrize("own", [{}, {"edge.steps": 2}, {"server.strategy": "FedMedian"}, {"preset": "published"}])
def test_giving_or_taking_an_epsilon_keeps_the_users_own_choices(own):
    plain, private = load_settings(None, SCHEDULE | own), load_settings(None, SCHEDULE | own | {"privacy.epsilon": 2})
    assert (with_epsilon(plain, 2.0), with_epsilon(private, None)) == (private, plain)


def test_the_steps_that_a_private_preset_leaves_out_are_no_departures_of_the_users():
    assert departures(load_settings(None, {"privacy.epsilon": 2})) == ["privacy.epsilon"]


def test_a_presets_value_that_the_user_gave_holds_only_in_the_users_own_entries():
    own = load_settings(None, SCHEDULE | {"server.shrink": True})
    assert federated(own) == federated(load_settings(None, SCHEDULE)) | {"config": own}
    assert with_epsilon(own, 3.0) == load_settings(None, SCHEDULE | {"server.shrink": True, "privacy.epsilon": 3.0})

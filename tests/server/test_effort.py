import json

import pytest
import torch
from torch import nn

import fedtier
from fedtier.common.config.loading import load_settings
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.server import effort
from tests.builders import blobs, network

FLEET = {"topology.edges": 0, "topology.devices": 20, "client.epochs": 1}
SHAPE = (1, 64, 64)


def chosen(values=(), rows=256, channels=48, held=4):
    """48 channels take 9.4 million multiplications a row, and 40 take 7.9 million."""
    layers = [nn.Conv2d(1, channels, 7, padding=3), nn.BatchNorm2d(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = Model(nn.Sequential(*layers, nn.Linear(channels, 2)), TaskSpec(SHAPE, ("a", "b")))
    settings = load_settings(None, FLEET | dict(values))
    public = Examples(torch.zeros(held, *SHAPE), torch.zeros(held, dtype=torch.int64))
    before, after = settings.flattened(), effort.in_proportion(settings, model, public, rows).flattened()
    return {key: value for key, value in after.items() if before[key] != value}


def test_the_work_on_public_rows_follows_a_costly_models_training():
    off = {"server.shrink": False, "client.whiten": False}
    assert chosen() == off | {"server.quick_sample": 64, "server.reference_steps": 8}
    assert chosen(rows=64) == off | {"server.quick_sample": 32, "server.reference_steps": 2, "edge.steps": 1}
    assert chosen({"edge.steps": 9, "server.reference_steps": 3}, rows=64) == off | {"server.quick_sample": 32}


@pytest.mark.parametrize("case", [{"channels": 40}, {"rows": 2000}, {"held": 0}, {"values": {"privacy.group": 2}}])
def test_other_runs_keep_the_whole_sample(case):
    assert chosen(**case) == {"server.quick_sample": 0}


@pytest.mark.parametrize("values", [{"preset": "published"}, {"preset": "fedavg"}, {"server.quick_sample": 0}])
def test_the_published_methods_and_those_who_opt_out_are_left_alone(values):
    assert chosen(values) == {}


def test_the_bound_on_steps_also_bounds_the_estimate_of_a_devices_rows():
    client = load_settings(None, {"client.epochs": 2, "client.most_steps": 10, "client.batch": 8}).client
    assert [effort.rows_per_request(client, rows) for rows in (30, 5000, 0)] == [60, 80, 80]


def test_a_costly_model_learns_from_a_quick_sample_and_rejects_a_bad_majority(tmp_path, monkeypatch):
    monkeypatch.setattr(effort, "COSTLY", 0)
    settings = FLEET | {"topology.devices": 10, "server.rounds": 6, "attack.kind": "sign", "attack.fraction": 0.6}
    result = fedtier.simulate(
        network(), blobs(1280, 1), blobs(300, 2), blobs(600, 3), settings=settings, out=tmp_path, progress=False
    )
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["server.quick_sample"] == 32
    assert result.metrics["accuracy"] > 0.9
    assert sorted(result.summary["suspects"]) == sorted(result.summary["attackers"])


def test_what_the_user_gives_is_kept_even_if_it_is_the_presets_value():
    given = {"edge.steps": 5, "server.shrink": True, "client.whiten": True}
    assert chosen(given, rows=64) == {"server.quick_sample": 32, "server.reference_steps": 2}
    assert "server.quick_sample" not in chosen({"server.quick_sample": 50, "privacy.group": 2})


def test_the_rows_of_own_clients_count_as_unknown_as_they_are_to_a_deployed_server():
    own = {"client.source": "mine:client"}
    assert chosen(own, rows=64) == chosen(own, rows=0)


def test_devices_leave_validation_to_a_parent_that_screens_unless_they_are_given_a_tolerance():
    cases = [{}, {"client.tolerance": 0.05}, {"server.screen": False}, {"topology.edges": 2, "edge.screen": False}]
    found = [load_settings(None, FLEET | {"server.quick_sample": 32} | case).devices_validate for case in cases]
    assert found == [False, True, True, True]


def test_edges_reject_bad_devices_by_a_quick_sample_and_an_extended_run_is_exact(tmp_path):
    settings = FLEET | {"topology.edges": 2, "topology.devices": 8, "edge.rounds": 2, "server.quick_sample": 32}
    settings |= {"attack.kind": "sign", "attack.fraction": 0.25}
    module, rows = network(), (blobs(640, 1), blobs(200, 2), blobs(600, 3))
    whole, _, extended = (
        fedtier.simulate(module, *rows, settings=settings | {"server.rounds": rounds}, out=tmp_path / name)
        for name, rounds in (("whole", 5), ("parts", 2), ("parts", 5))
    )
    assert whole.metrics["accuracy"] > 0.9 and extended.metrics == whole.metrics
    assert sorted(whole.summary["suspects"]) == sorted(whole.summary["attackers"])

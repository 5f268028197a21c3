"""Whole runs under the presets that compress."""

import pytest
import torch
from torch import nn

import fedtier
from fedtier.common.protocol.inbox import Inbox
from fedtier.link.flower.children import OurChildren
from tests.builders import history, model_bytes, train_blobs, verdicts

PRESETS = ["default", "lean"]
HALF = {"topology.devices": 6, "topology.fraction": 0.5}


def wide(width=100):
    """With 100, too large for any tier of either preset to send all entries."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(width, 3))


@pytest.mark.parametrize(
    ("preset", "edges", "edge_rounds"),
    [("default", 0, 1), ("lean", 0, 1), ("lean", 2, 1), ("default", 2, 2), ("lean", 2, 3)],
)
def test_an_extended_run_equals_an_unbroken_one_bit_for_bit(tmp_path, preset, edges, edge_rounds):
    settings = HALF | {"preset": preset, "topology.edges": edges, "edge.rounds": edge_rounds, "client.l1": 0.0}
    for name, rounds in [("unbroken", 4), ("extended", 1), ("extended", 2), ("extended", 4)]:
        result = train_blobs(tmp_path / name, settings | {"server.rounds": rounds}, model=wide())
    assert model_bytes(tmp_path / "extended") == model_bytes(tmp_path / "unbroken")
    assert history(tmp_path / "extended") == history(tmp_path / "unbroken")
    assert result.metrics["accuracy"] > 0.8
    assert max(max(v["bytes_up"], v["bytes_down"]) for v in verdicts(tmp_path / "extended")) < 4 * 11_103


@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_interrupted_between_two_edge_rounds_resumes_bit_for_bit(tmp_path, monkeypatch, preset):
    settings, opened = HALF | {"preset": preset}, Inbox.open

    def interrupt(self, request):
        if request.round_id == (2, 2):
            raise KeyboardInterrupt
        return opened(self, request)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Inbox, "open", interrupt)
        train_blobs(tmp_path / "resumed", settings, model=wide())
    for name in ("resumed", "unbroken"):
        train_blobs(tmp_path / name, settings, model=wide())
    assert model_bytes(tmp_path / "resumed") == model_bytes(tmp_path / "unbroken")


@pytest.mark.parametrize("edge_rounds", [1, 2, 3])
def test_no_node_of_a_healthy_fleet_is_asked_twice(tmp_path, monkeypatch, edge_rounds):
    answers, read = [], OurChildren.read
    monkeypatch.setattr(OurChildren, "read", lambda *arguments: answers.append(a := read(*arguments)) or a)
    train_blobs(tmp_path, HALF | {"preset": "lean", "edge.rounds": edge_rounds, "server.rounds": 6}, model=wide())
    assert len(answers) == len(verdicts(tmp_path))


@pytest.mark.parametrize("preset", ["fedavg", "default"])
def test_devices_keep_to_their_budget_and_use_it(tmp_path, preset):
    train_blobs(tmp_path, {"preset": preset, "client.budget": 1500, "client.l1": 0.0}, model=wide())
    sent = [v["bytes_up"] for v in verdicts(tmp_path) if v.get("edge") and v["verdict"] == "kept"]
    assert 1400 < min(sent) <= max(sent) <= 1500


def test_a_budget_below_the_buffers_is_refused(tmp_path):
    with pytest.raises(fedtier.InputError, match=r"client\.budget = 800"):
        train_blobs(tmp_path, {"client.budget": 800}, model=wide())


@pytest.mark.parametrize("width", [1, 6, 15, 40])
def test_compression_adds_no_bytes_to_a_small_model(tmp_path, width):
    exact = {f"{t}.{k}": v for t in ("client", "edge", "server") for k, v in [("density", 1.0), ("bits", 32)]}
    module, sent = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)), {}
    for name, changes in [("compressed", {}), ("exact", exact)]:
        settings = HALF | {"preset": "default", "server.rounds": 8, "client.l1": 0.0, "client.sample": 0} | changes
        train_blobs(tmp_path / name, settings, model=module)
        # The briefs differ by the settings' own names, so the rounds in which they travel are left out.
        lines = history(tmp_path / name)[4:]
        sent[name] = [sum(line["bytes"][link] for line in lines) for link in ("device_up", "device_down", "edge_down")]
    assert all(ours <= plain for ours, plain in zip(*sent.values(), strict=True)), sent

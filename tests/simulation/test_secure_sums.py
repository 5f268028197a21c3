import pytest
import torch
from torch import nn

import fedtier
from fedtier.common.errors import InputError
from tests.builders import blobs, history, model_bytes, network, targets, train_scalar, verdicts, weight

DEFAULT = {"preset": "default", "privacy.group": 3, "server.rounds": 4, "topology.fraction": 1.0, "client.lr": 0.1}


def simulate(out, settings=(), model=None, public=blobs(48, 3), **more):  # noqa: B008
    devices, given = [blobs(30, seed) for seed in range(10, 19)], DEFAULT | dict(settings)
    return fedtier.simulate(
        model or network(), devices, blobs(60, 2), public, settings=given, out=out, progress=False, **more
    )


@pytest.mark.parametrize("edges", [0, 2])
def test_members_count_equally_and_one_without_rows_does_not_show(tmp_path, edges):
    devices = [targets(2, 8), targets(6, 40), targets(8), targets(0, 0)]
    result = train_scalar(tmp_path, devices, {"privacy.group": 2, "topology.edges": edges})
    assert weight(result) == pytest.approx((1 + 3 + 4 + 0) / 4, abs=1e-5)
    assert len({(v["verdict"], v["bytes_up"]) for v in verdicts(tmp_path) if v["node"].startswith("device")}) == 1


@pytest.mark.parametrize("edges", [0, 3])
def test_under_fedavg_the_model_and_its_batch_norm_are_those_of_a_run_in_the_clear(tmp_path, edges):
    settings = {"preset": "fedavg", "topology.edges": edges}
    clear, summed = (
        simulate(tmp_path / str(group), settings | {"privacy.group": group}, network(nn.BatchNorm1d(6))).state_dict()
        for group in (1, 3)
    )
    torch.testing.assert_close(summed, clear, atol=1e-3, rtol=1e-3)
    assert history(tmp_path / "3")[-1]["train_loss"] == pytest.approx(
        history(tmp_path / "1")[-1]["train_loss"], abs=1e-3
    )


def test_it_learns_without_public_rows(tmp_path):
    assert simulate(tmp_path, {"data.public": 0, "topology.edges": 0}, public=None).metrics["accuracy"] > 0.9


def test_a_run_that_is_resumed_gives_the_same_model(tmp_path):
    simulate(tmp_path / "whole", {"topology.edges": 2})
    for rounds in (2, 4):
        simulate(tmp_path / "parts", {"topology.edges": 2, "server.rounds": rounds})
    assert model_bytes(tmp_path / "whole") == model_bytes(tmp_path / "parts")


@pytest.mark.slow
def test_flowers_engine_gives_the_same_model(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    settings = {"topology.edges": 2, "server.rounds": 2, "preset": "fedavg"}
    local, flower = (simulate(tmp_path / engine, settings, engine=engine) for engine in ("local", "flower"))
    assert flower.summary["verdicts"] == {"kept": sum(local.summary["verdicts"].values())}
    assert flower.metrics["loss"] == pytest.approx(local.metrics["loss"], rel=1e-3)


def test_a_bad_device_spoils_its_own_group_only(tmp_path):
    attack = {
        "attack.kind": "sign",
        "attack.fraction": 0.12,
        "attack.scale": 20.0,
        "server.rounds": 8,
        "topology.edges": 0,
    }
    result = simulate(tmp_path, attack)
    rejected = {verdict["node"] for verdict in verdicts(tmp_path) if verdict["verdict"] == "rejected"}
    assert len(rejected) == 3 and set(result.summary["attackers"]) < rejected
    assert result.metrics["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"topology.edges": 4}, "an edge has only 2"),
        ({"topology.edges": 0, "privacy.group": 10}, "only 9"),
        ({"client.budget": 900}, "client.budget"),
    ],
)
def test_groups_that_cannot_be_had_are_refused(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        simulate(tmp_path, settings)


def test_an_ordinary_flower_app_cannot_have_secure_sums():
    with pytest.raises(InputError, match=r"privacy\.group"):
        fedtier.Device(network(), blobs(10), settings={"privacy.group": 3})

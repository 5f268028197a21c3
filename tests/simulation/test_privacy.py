"""Whole runs under differential privacy. Their noise does not repeat, so it is seeded here."""

import json
import os

import numpy as np
import pytest
from torch import nn

import fedtier
from fedtier.client.node import DeviceNode
from fedtier.common.config.loading import load_settings
from fedtier.common.errors import InputError
from fedtier.common.model.saved import load_saved
from fedtier.common.task.datasets import rows_of
from fedtier.data.datasets import trial_of
from fedtier.data.trial import load_trial
from tests.builders import blobs, history, model_bytes, network
from tests.ward import SETTINGS, ward, write

PRIVATE = {"privacy.epsilon": 3.0, "server.rounds": 6, "topology.devices": 4, "topology.edges": 0}


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)


def private(out, settings=(), model=None, public=None):
    values = PRIVATE | ({} if public else {"data.public": 0}) | dict(settings)
    return fedtier.simulate(
        model or network(), blobs(3000, 1), blobs(300, 2), public, settings=values, out=out, progress=False
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"topology.edges": 2},
        {"privacy.trust": "parent"},
        {"privacy.group": 4},
        {"privacy.group": 2, "privacy.trust": "parent"},
        {"privacy.unit": "device", "privacy.trust": "parent", "topology.devices": 60},
        {"preset": "fedavg"},
    ],
    ids=str,
)
def test_it_learns_with_no_public_rows_and_spends_its_budget(tmp_path, settings):
    result = private(tmp_path, settings)
    assert result.metrics["accuracy"] > 0.9
    assert result.summary["privacy"]["epsilon"] == pytest.approx(3)
    assert set(result.summary["verdicts"]) == {"kept"}
    assert {line["train_loss"] for line in history(tmp_path)} == {None}


def test_it_improves_on_the_public_rows(tmp_path):
    settings = {"privacy.epsilon": 8.0, "privacy.trust": "parent", "topology.edges": 0, "data.public": 40}
    result = fedtier.simulate(settings=settings, out=tmp_path, progress=False)
    assert result.metrics["accuracy"] > result.summary["public_only"]["accuracy"] + 0.05


def test_the_same_seed_gives_another_model(tmp_path):
    assert model_bytes(private(tmp_path / "a").out) != model_bytes(private(tmp_path / "b").out)


def test_the_summary_states_the_guarantee(tmp_path):
    assert private(tmp_path).summary["privacy"].items() >= {
        "delta": 1e-6, "unit": "row", "trust": "nobody", "group": 1,
        "sentence": "Any one row of a device is protected from everyone, the device's parent included, "
        "with ε = 3 spent at δ = 1e-06.",
    }.items()  # fmt: skip


def test_a_run_is_extended_only_within_its_budget(tmp_path):
    half = private(tmp_path / "a", {"privacy.answers": 12}).summary["privacy"]["epsilon"]
    assert 3 / 2 < half < 3 / 2**0.5  # ε grows a little faster than the root of the answers
    longer = private(tmp_path / "a", {"privacy.answers": 12, "server.rounds": 14}).summary
    assert (longer["privacy"]["epsilon"], longer["verdicts"]) == (pytest.approx(3), {"kept": 48, "abstained": 8})
    assert not private(tmp_path / "c", {"privacy.answers": 1}).summary["suspects"]
    private(tmp_path / "b")
    with pytest.raises(InputError, match="spreads its privacy budget over 6 answers"):
        private(tmp_path / "b", {"server.rounds": 7})


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False)])
def test_batch_norm_is_refused_with_the_remedy(tmp_path, layer):
    with pytest.raises(InputError, match="GroupNorm"):
        private(tmp_path, model=network(layer))


def test_a_frozen_batch_norm_and_dropout_are_allowed(tmp_path):
    model = network(nn.BatchNorm1d(6).requires_grad_(False).eval(), nn.Dropout(0.1))
    assert private(tmp_path, model=model, public=blobs(40, 3)).metrics["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"client.local": ["2.*"]}, "client.personalise"),
        ({"privacy.epsilon": None, "privacy.unit": "device"}, "nothing"),
    ],
)
def test_settings_that_would_void_the_guarantee_are_refused(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        private(tmp_path, settings)


def test_a_gross_attack_is_rejected(tmp_path):
    settings = {"attack.kind": "sign", "attack.fraction": 0.25, "attack.scale": 100.0, "privacy.epsilon": 30.0}
    assert private(tmp_path, settings, public=blobs(40, 3)).metrics["accuracy"] > 0.9


@pytest.mark.parametrize("public", ["shared.csv", 0])
def test_the_devices_rows_shape_neither_the_schema_nor_the_settings(cli, tmp_path, public):
    write("shared.csv", ward(200))
    made = []
    for name, rows in {"many": 900, "few": 300}.items():
        write(f"{name}.csv", ward(rows))
        files = {"data.source": f"{name}.csv", "data.public": public, "data.test": "shared.csv"}
        fedtier.simulate(settings=SETTINGS | PRIVATE | files | {"server.rounds": 1}, out=name, progress=False)
        made.append(
            (json.loads((tmp_path / name / "run.json").read_text())["settings"], load_saved(tmp_path / name).spec)
        )
    assert made[0] == made[1]


def test_rows_that_are_cut_out_for_the_server_make_the_schema(cli, tmp_path):
    columns = ward()
    columns["pulse"] = np.arange(600.0)
    write("ward.csv", columns)
    settings = SETTINGS | PRIVATE | {"data.public": 0, "data.split": "last", "data.time": ""}
    fedtier.simulate(settings=settings, out="run", progress=False)
    (pulse,) = [feature for feature in load_saved(tmp_path / "run").spec.schema.features if feature.name == "pulse"]
    assert pulse.centre == pytest.approx(540, abs=5)
    with pytest.raises(InputError, match="nothing gives a schema"):
        fedtier.simulate(settings=settings | {"data.test": 0}, out="other", progress=False)


@pytest.mark.parametrize("time", [{}, {"data.horizon": 1, "data.window": 2}])
def test_no_row_changes_how_another_is_encoded(cli, tmp_path, time):
    rng, found = np.random.default_rng(0), []
    write("shared.csv", {"x": rng.normal(size=100), "y": rng.normal(size=100)})
    x, y = rng.normal(size=3001), np.r_[[9999.0] * 20, rng.normal(size=2980), 7.0]
    for rows in (3000, 3001):
        write("own.csv", {"x": x[:rows], "y": y[:rows]})
        files = {"data.source": "own.csv", "data.public": "shared.csv", "data.test": "shared.csv", "data.label": "y"}
        settings = load_settings(None, files | PRIVATE | time | {"topology.devices": 1})
        (own,) = load_trial(settings).devices.values()
        found.append(own.y.sort().values[-10:].tolist())
    assert found[0] == found[1]


def test_a_devices_label_adds_no_class_to_a_built_in_model():
    parts = (blobs(60, 1), blobs(60, 2, classes=(0, 3)), blobs(60, 3))
    usual, odd, test = (rows_of(part, "rows", None) for part in parts)
    with pytest.raises(InputError, match="b has other labels"):
        trial_of(load_settings(None, {"privacy.epsilon": 3.0}), None, None, {"a": usual, "b": odd}, test, None)


def test_the_guarantee_does_not_cover_the_run_that_it_starts_from(tmp_path):
    settings = {"server.rounds": 1, "topology.edges": 0}
    fedtier.simulate(settings=settings, out=tmp_path / "open", progress=False)
    later = settings | {"privacy.epsilon": 1.0, "model.start": str(tmp_path / "open")}
    sentence = fedtier.simulate(settings=later, out=tmp_path / "later", progress=False).summary["privacy"]["sentence"]
    assert "on top of what the earlier run" in sentence


def test_an_edge_that_draws_noise_anew_asks_for_new_answers(tmp_path, monkeypatch):
    draws, prepare = [], DeviceNode.prepare
    monkeypatch.setattr(
        DeviceNode, "prepare", lambda node, request: draws.append(request.draw) or prepare(node, request)
    )
    for out in "ab":
        private(tmp_path / out, {"privacy.trust": "parent", "topology.edges": 1, "server.rounds": 1})
    assert len({draw.nonce for draw in draws}) == 4  # two runs of two edge rounds


def test_attackers_that_would_send_nan_abstain(tmp_path):
    result = private(tmp_path, {"attack.kind": "nan", "attack.fraction": 0.25})
    assert result.summary["verdicts"] == {"kept": 18, "abstained": 6}


def test_the_public_rows_are_trained_on_once_for_the_first_model_and_the_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr("fedtier.server.baseline.trained_alone", lambda *_: pytest.fail("trained again"))
    assert private(tmp_path, {"server.rounds": 1}, public=blobs(120, 3)).summary["public_only"]["accuracy"] > 0.8

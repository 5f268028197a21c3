"""Simulations in which the devices score the model."""

import json
import re

import pytest
import safetensors.torch
import torch
from flwr.client import NumPyClient
from torch.utils.data import TensorDataset

import fedtier
from fedtier.client.holdout import divided
from fedtier.client.node import DeviceNode
from fedtier.common.config.loading import load_settings
from fedtier.common.model.metrics import evaluate
from fedtier.common.protocol.messages import Reply, pack, squeeze
from fedtier.common.protocol.scores import DeviceScores, Parts, read_scores
from fedtier.common.task.examples import joined
from fedtier.link.flower.poll import Poll
from fedtier.server.device_scores import FleetScores, summarised, with_holdout
from fedtier.simulation.run import load
from tests.builders import PLAIN, assignments, blobs, history, model_bytes, network, scalar, targets
from tests.common.task.test_sums import CLASSES, counted
from tests.ward import write

UNTESTED = {
    "preset": "fedavg",
    "data.source": "digits",
    "data.test": 0,
    "data.public": 0,
    "topology.edges": 2,
    "topology.devices": 4,
    "server.rounds": 3,
    "client.lr": 0.2,
}
COMPRESSED = UNTESTED | {"server.density": 0.2, "server.bits": 4, "server.averaging": True}


def train(out, settings=(), base=UNTESTED):
    return fedtier.simulate(settings=base | dict(settings), out=out, progress=False)


def test_with_no_test_rows_the_metrics_are_of_the_delivered_model_on_the_reported_rows(tmp_path):
    result = train(tmp_path, base=COMPRESSED)
    simulation = load(load_settings(None, assignments(COMPRESSED)[1::2]), tmp_path)
    model, settings = simulation.plan.model, with_holdout(simulation.plan)
    weights = model.layout.weights(safetensors.torch.load(model_bytes(tmp_path)))
    rows = {name: divided(own, settings, name).reported for name, own in simulation.trial.devices.items()}
    scores = result.summary["device_metrics"]
    for found, names in [
        (result.metrics, rows),
        (scores["sites"]["edge-1"], ["device-2", "device-3"]),
        (scores["devices"]["device-0"], ["device-0"]),
    ]:
        expected = evaluate(model, weights, joined([rows[name] for name in names]))
        assert (found["loss"], found["accuracy"]) == pytest.approx((expected["loss"], expected["accuracy"]))
    assert result.metrics.items() <= scores.items() and "withheld" not in result.summary
    losses = [line["metrics"]["loss"] for line in history(tmp_path)]
    assert losses == sorted(losses, reverse=True) and len(set(losses)) == 3


def test_scoring_leaves_no_trace_in_a_run_that_is_extended_or_opened_again(tmp_path):
    straight, _ = train(tmp_path / "a", base=COMPRESSED), train(tmp_path / "b", {"server.rounds": 2}, COMPRESSED)
    for _ in range(2):
        assert train(tmp_path / "b", base=COMPRESSED).summary["device_metrics"] == straight.summary["device_metrics"]
    assert history(tmp_path / "a") == history(tmp_path / "b")


def test_the_page_and_status_show_the_final_scores_and_those_of_personal_models(tmp_path, cli):
    settings = UNTESTED | {"client.personalise": True, "data.public": 100}
    printed = cli("simulate", *assignments(settings), "--out", "run").stdout
    summary, page = json.loads((tmp_path / "run/summary.json").read_text()), (tmp_path / "run/report.html").read_text()
    assert summary["public_only"]["accuracy"] > 0.5
    for label, key in (("held out", "device_metrics"), ("personal", "personal_metrics")):
        figure = f"{summary[key]['accuracy']:.1%}"
        assert f"{label}  accuracy {figure}" in printed and f"{label} accuracy {figure}" in cli("status", "run").stdout
        assert f">{summary[key]['devices']['device-1']['accuracy']:.1%}</td>" in page
    assert "Scores by site" in page and "test rows" not in page


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"client.lr": 1e-9}, "no better than guessing .* Raise client.lr"),
        ({"client.lr": 1e6}, "Lower client.lr"),
        ({"client.holdout": 0.001}, "no device could score it"),
        ({"client.holdout": 0}, ""),
    ],
)
def test_the_devices_scores_decide_whether_the_model_is_delivered(tmp_path, settings, words):
    reason = train(tmp_path, settings | {"server.rounds": 2}).summary.get("withheld", "")
    assert re.search(words, reason) and bool(reason) == bool(words)


def test_a_model_that_is_worse_than_its_start_is_withheld(tmp_path):
    settings = {"model.start": str(train(tmp_path / "a").out), "server.rounds": 1}
    assert "withheld" not in train(tmp_path / "b", settings).summary
    spoilt = train(tmp_path / "c", settings | {"attack.kind": "sign", "attack.fraction": 0.5})
    assert "clearly worse than model.start" in spoilt.summary["withheld"]


@pytest.mark.parametrize("sums", [b"junk", squeeze(pack([[]])), squeeze(pack([[[9, {"loss": 1.0}, {"hits": [1]}]]]))])
def test_a_device_that_sends_nonsense_costs_only_its_own_scores(tmp_path, monkeypatch, sums):
    honest = DeviceNode.with_scores

    def lying(device, reply):
        if device.name == "device-0" and reply.kind == "sums":
            return Reply(reply.round_id, "sums", sums=sums)
        return honest(device, reply)

    monkeypatch.setattr(DeviceNode, "with_scores", lying)
    scores = train(tmp_path, {"server.rounds": 1}).summary["device_metrics"]
    assert list(scores["unscored"]) == ["device-0"] and len(scores["devices"]) == 3


@pytest.mark.parametrize("personalise", [False, True])
def test_every_parent_allows_for_the_time_that_personalising_takes(tmp_path, monkeypatch, personalise):
    slow = []

    def noted(*arguments, **options):
        slow.append((poll := Poll(*arguments, **options)).slow)
        return poll

    monkeypatch.setattr("fedtier.link.flower.queries.Poll", noted)
    train(tmp_path, {"server.rounds": 1, "topology.devices": 2, "client.personalise": personalise})
    assert slow == [personalise] * 3  # the server and both edges


class Unscoring(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 1], 10, {}


class Scoring(Unscoring):
    def __init__(self, rows):
        self.rows = rows

    def evaluate(self, parameters, config):
        return float(parameters[0].item()), self.rows, {"size": self.rows, "note": "text"}


def test_users_own_clients_score_with_their_evaluate(tmp_path):
    clients = {"a": Scoring(10), "b": Scoring(20), "c": Scoring(4), "d": Unscoring()}
    result = fedtier.simulate(scalar(2), test=targets(3), clients=clients, settings=PLAIN, out=tmp_path, progress=False)
    scores = result.summary["device_metrics"]
    assert (scores["loss"], scores["size"], scores["rows"]) == (3, pytest.approx(500 / 30), 30)
    assert list(scores["unscored"]) == ["c", "d"]


def test_unequal_devices_give_the_figures_of_their_rows_together(tmp_path):
    rows = [TensorDataset(x, y % 2) for size in (30, 600) for x, y in [blobs(size).tensors]]
    torch.manual_seed(0)
    model = network().append(torch.nn.Linear(3, 2))
    summary = fedtier.simulate(model, rows, rows, settings=PLAIN, out=tmp_path, progress=False).summary
    for name, error in {"loss": 1e-6, "accuracy": 1e-6, "roc_auc": 0.02}.items():  # the last is of binned scores
        assert summary["device_metrics"][name] == pytest.approx(summary["metrics"][name], abs=error)


@pytest.mark.parametrize("more", [{}, {"data.task": "anomaly"}, {"client.personalise": True}])
def test_no_scores_on_the_wire_place_fewer_than_five_rows(tmp_path, monkeypatch, more):
    def overheard(*args, **kwargs):
        heard.extend((found := read_scores(*args, **kwargs)).values())
        return found

    heard, x = [], torch.randn(2, 900, generator=torch.manual_seed(0)).numpy()
    monkeypatch.setattr("fedtier.server.device_scores.read_scores", overheard)
    columns = {"x": x[0], "label": (x.sum(0) > 0).astype(int), "ward": ["small"] * 100 + ["large"] * 800}
    write(tmp_path / "rows.csv", columns)
    settings = {"data.source": str(tmp_path / "rows.csv"), "data.device": "ward", "data.test": 0, "server.rounds": 2}
    devices = train(tmp_path / "run", more, settings).summary["device_metrics"]["devices"]
    parts = [part for one in heard for part in (one.shared, one.personal)]
    sent = [sums for part in parts for sums in (part.reported, part.steering) if sums]
    assert len(sent) >= 3
    for sums in sent:
        assert min(sums.in_ranges(sums.scores).values()) >= 5
        assert bool(sums.areas) == (min(sum(rows.values()) for rows in sums.by_label) >= 10)
        assert all(area == round(area, 2) for area in sums.areas.values())
    assert "roc_auc" not in devices["small"]
    assert devices["large"]["roc_auc"] in [sums.areas.get("roc_auc") for sums in sent]


@pytest.mark.parametrize(("rows", "reported"), [(10, 5), (20, 5), (100, 10)])
def test_by_default_small_devices_hold_out_enough_rows_to_be_scored(tmp_path, rows, reported):
    devices = [blobs(rows, seed) for seed in range(3)]
    summary = fedtier.simulate(network(), devices, settings=PLAIN, out=tmp_path, progress=False).summary
    assert summary["device_metrics"]["rows"] == 3 * reported


class Claiming(Unscoring):
    def __init__(self, loss, rows):
        self.claim = loss, rows, {}

    def evaluate(self, parameters, config):
        return self.claim


@pytest.mark.parametrize(
    ("claim", "loss", "rows", "capped"),
    [
        ((1.0, 180), 220 / 200, 200, []),  # a large site
        ((50.0, 10), 540 / 30, 30, []),  # one that the model serves badly
        ((0.0, 10**9), 40 / 40, 40, ["c"]),
        ((float("nan"), 10), 120 / 30, 30, ["c"]),
    ],
)
def test_the_fleets_figures_are_exact_unless_a_device_is_beyond_belief(tmp_path, claim, loss, rows, capped):
    clients = {"a": Claiming(2.0, 10), "b": Claiming(2.0, 10), "c": Claiming(*claim)}
    result = fedtier.simulate(scalar(2), test=targets(3), clients=clients, settings=PLAIN, out=tmp_path, progress=False)
    scores = result.summary["device_metrics"]
    assert (scores["loss"], scores["rows"], scores["capped"]) == (pytest.approx(loss), rows, capped)


def test_a_summary_gives_no_figures_by_class_from_which_those_of_a_few_rows_follow():
    sent = {"few": counted([18, 1], [20, 1]), "many": counted([9, 5], [10, 8]), "one class": counted([6, 0], [8, 0])}
    final = {name: DeviceScores(Parts(sums)) for name, sums in sent.items()}
    found = summarised(FleetScores(1, final, {"few": "a", "many": "b", "one class": "b"}, {}), "shared", CLASSES)
    assert found["sites"]["a"] == {"loss": 0.5, "accuracy": 19 / 21, "rows": 21}
    assert found["devices"]["few"] == found["sites"]["a"] | {"site": "a"}
    assert found["devices"]["many"]["recall"] == {"a": 0.9, "b": 5 / 8}
    assert found["devices"]["one class"]["recall"] == {"a": 0.75}
    assert found["recall"] == {"a": 33 / 38, "b": 6 / 9}

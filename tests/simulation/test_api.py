import json

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import fedtier
from fedtier.common.config.presets import PRESETS
from fedtier.common.task.examples import Examples
from fedtier.common.task.sampling import split_public
from tests.builders import (
    PLAIN,
    blobs,
    history,
    model_bytes,
    network,
    targets,
    tied_network,
    train_blobs,
    train_scalar,
    verdicts,
    weight,
)


def test_the_files_of_a_run_describe_the_saved_model_and_add_up(tmp_path):
    module = network()
    result = train_blobs(tmp_path, model=module)
    torch.testing.assert_close(module.state_dict(), network().state_dict(), rtol=0, atol=0)

    module.load_state_dict(result.state_dict())
    x, y = blobs(60, 2).tensors
    summary, lines = json.loads((tmp_path / "summary.json").read_text()), history(tmp_path)
    assert summary == result.summary
    assert summary["metrics"] == lines[-1]["metrics"]
    assert summary["metrics"]["accuracy"] == pytest.approx((module(x).argmax(1) == y).float().mean().item())
    assert summary["metrics"]["loss"] == pytest.approx(nn.functional.cross_entropy(module(x), y).item())
    assert (summary["rounds"], summary["parameters"]) == (3, 4 * 6 + 6 + 6 * 3 + 3)
    assert [line["round"] for line in lines] == [1, 2, 3]
    for link in ("device_up", "device_down", "edge_up", "edge_down"):
        assert summary["bytes"][link] == sum(line["bytes"][link] for line in lines) > 0


@pytest.mark.parametrize("edges", [0, 2])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_learns_from_devices_with_one_class_each(tmp_path, preset, edges):
    devices = [blobs(12, seed, classes=(seed % 3,)) for seed in range(6)]
    settings = PLAIN | {"preset": preset, "topology.edges": edges, "server.rounds": 8, "client.steps": 2}
    result = fedtier.simulate(network(), devices, blobs(90, 9), blobs(48, 8), settings=settings, out=tmp_path)
    assert result.metrics["accuracy"] > 0.8


@pytest.mark.parametrize("middle", [(), (nn.Dropout(0.3),)], ids=["plain", "dropout"])
def test_one_seed_gives_one_model_whatever_was_drawn_before(tmp_path, middle):
    for name, seed in [("first", 0), ("again", 0), ("other", 1)]:
        torch.rand(3)
        train_blobs(tmp_path / name, {"seed": seed}, model=network(*middle))
    assert model_bytes(tmp_path / "first") == model_bytes(tmp_path / "again") != model_bytes(tmp_path / "other")


def test_test_rows_steer_nothing(tmp_path):
    train_blobs(tmp_path / "one", {"preset": "default"})
    train_blobs(tmp_path / "two", {"preset": "default"}, test=blobs(7, 5, classes=(1,)))
    assert model_bytes(tmp_path / "one") == model_bytes(tmp_path / "two")


def test_any_dataset_of_pairs_trains_as_its_tensors_do(tmp_path):
    train_blobs(tmp_path / "tensors", train=blobs(96, 1))
    train_blobs(tmp_path / "subset", train=Subset(blobs(96, 1), range(96)))
    assert model_bytes(tmp_path / "tensors") == model_bytes(tmp_path / "subset")


@pytest.mark.parametrize("preset", ["fedavg", "default"])
def test_batchnorm_keeps_whole_counters_and_positive_variances(tmp_path, preset):
    # Variances fall fast from 1 on such small inputs: momentum would carry them below zero.
    devices = [TensorDataset(x / 100, y) for x, y in (blobs(rows, rows).tensors for rows in (1, 5, 20, 31))]
    settings = {"preset": preset, "server.momentum": 0.9, "client.l1": 5.0, "client.sample": 0, "edge.steps": 0}
    settings |= {"edge.screen": False, "server.screen": False}  # the held rows are a hundred times these
    state = train_blobs(tmp_path, settings, model=network(nn.BatchNorm1d(6)), train=devices).state_dict()
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.num_batches_tracked"] == 3 * 2 * 3  # server rounds × edge rounds × steps
    torch.testing.assert_close(state["1.running_var"], torch.full((6,), 0.9**18), rtol=0, atol=1e-2)


def test_tied_weights_stay_tied_and_count_once(tmp_path):
    result = train_blobs(tmp_path, model=tied_network())
    state = result.state_dict()
    assert torch.equal(state["0.weight"], state["2.weight"])
    assert not torch.equal(state["0.weight"], tied_network()[0].weight)
    assert result.summary["parameters"] == 16 + 4 + 4 + 12 + 3


def test_frozen_parameters_stay_and_do_not_travel_again(tmp_path):
    module = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 2), nn.Linear(2, 3))
    state = train_blobs(tmp_path, {"client.train": ["2.*"]}, model=module).state_dict()
    assert {name for name, t in module.state_dict().items() if not torch.equal(t, state[name])} == {
        "2.weight",
        "2.bias",
    }
    later = [verdict for line in history(tmp_path)[1:] for verdict in line["verdicts"]]
    assert max(max(v["bytes_up"], v["bytes_down"]) for v in later) < 1000  # the frozen ones are 14,008 bytes


def test_bytes_are_those_of_dense_or_of_sparse_vectors(tmp_path):
    module, sent = nn.Sequential(nn.Linear(4, 250), nn.Linear(250, 3)), {}
    for l1 in (0.0, 1000.0):
        train_blobs(tmp_path / str(l1), {"client.l1": l1}, model=module)
        sent[l1] = [v["bytes_up"] for v in verdicts(tmp_path / str(l1)) if v.get("edge") and v["verdict"] == "kept"]
    assert 4 * 2003 <= min(sent[0.0]) <= max(sent[0.0]) < 4 * 2003 + 100
    assert max(sent[1000.0]) < 100


def test_a_class_with_too_few_public_rows_is_named_and_the_run_goes_on(tmp_path, caplog):
    result = train_blobs(tmp_path, public=blobs(41, classes=(0, 1) * 20 + (2,)))
    assert "too few public rows" in caplog.text
    assert "2 (1)" in caplog.text
    assert result.summary["verdicts"]["kept"] > 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train": blobs(96, classes=(0, 3))}, "train has a label outside"),
        ({"test": TensorDataset(torch.full((2, 4), torch.nan), torch.tensor([0, 1]))}, "test: .*NaN"),
        ({"public": TensorDataset(torch.ones(8, 5), torch.ones(8).long())}, "public has"),
        ({"public": blobs(2)}, "public rows"),
        ({"model": nn.Linear(5, 3)}, "the model"),
        ({"train": [blobs(9)] * 3}, r"topology\.devices = 4"),
        ({"settings": {"client.train": ["head.*"]}}, r"head\.\*"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, change, named):
    with pytest.raises(fedtier.InputError, match=named):
        train_blobs(tmp_path / "run", **change)
    assert not (tmp_path / "run").exists()


def test_an_edge_strategy_is_refused_when_the_data_gives_no_edges(tmp_path):
    settings = {"preset": "fedavg", "server.rounds": 1, "edge.strategy": "FedMedian"}
    with pytest.raises(fedtier.InputError, match=r"edge\.strategy"):
        fedtier.simulate(network(), [blobs(9)] * 3, blobs(9), settings=settings, out=tmp_path / "run")


def test_held_rows_are_never_trained_on(tmp_path):
    x, y = blobs(48, 3).tensors
    pools = split_public(Examples(torch.arange(48), y), 0)
    changed = {"none": [], "held": torch.cat([pools.edge_held.x, pools.server_held.x]), "shared": pools.shared.x}
    for name, rows in changed.items():
        inputs = x.clone()
        inputs[rows] += 1
        train_blobs(tmp_path / name, {"server.keep": "all"}, public=TensorDataset(inputs, y))
    assert model_bytes(tmp_path / "held") == model_bytes(tmp_path / "none") != model_bytes(tmp_path / "shared")


def test_with_averaging_the_runs_model_is_the_running_average_of_its_rounds(tmp_path):
    # The rounds end at 4 and 6, each halfway to 8. The second enters the average with a share of 7/8.
    result = train_scalar(tmp_path, [targets(8)], {"server.rounds": 2, "server.averaging": True})
    assert weight(result) == pytest.approx(4 + 7 / 8 * 2)
    assert result.metrics["rmse"] == pytest.approx(5.75)

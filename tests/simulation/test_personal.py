"""Personal models and `test` by device, through `fedtier.simulate`."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common.errors import InputError
from tests.builders import PLAIN, blobs, history, model_bytes, network, scalar, targets, verdicts

TRAINING = {"server.rounds": 4, "client.steps": 10, "client.lr": 0.1, "server.baseline": False}


def simulate(out, model, train, test, settings, public=None):
    return fedtier.simulate(model, train, test, public, settings=settings, out=out, progress=False)


def by_device(result, key, metric="accuracy"):
    return [one[metric] for one in result.summary[key]["devices"].values()]


@pytest.mark.parametrize("named", [False, True])
def test_each_device_reports_on_its_own_test_rows_and_trains_on_all_of_its_own(tmp_path, named):
    train, test = [targets(6), targets(10)], [targets(5, 10), targets(7, 30)]
    if named:
        train, test = dict(zip("ab", train, strict=True)), dict(zip("ba", test[::-1], strict=True))
    result = simulate(tmp_path, scalar(), train, test, PLAIN)  # w = 4
    assert by_device(result, "device_metrics", "loss") == [1, 9]
    assert by_device(result, "device_metrics", "rows") == [10, 30]
    assert result.metrics["loss"] == 7 and "personal_metrics" not in result.summary


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([targets(1)] * 2, [targets(1)], r"test\[1\] is missing"),
        ({"a": targets(1)}, {"a": targets(1), "b": targets(1)}, r"train\['b'\] is missing"),
        (targets(1), [targets(1)] * 2, "train has not"),
        ([targets(1)] * 2, [targets(1), blobs(9)], r"test\[1\] has \(shape"),
        ([targets(1)], [targets(1, 0)], "must both have rows"),
    ],
)
def test_test_sets_that_do_not_match_the_devices_are_refused(tmp_path, train, test, message):
    with pytest.raises(InputError, match=message):
        simulate(tmp_path / "run", scalar(), train, test, PLAIN)
    assert not (tmp_path / "run").exists()


def test_devices_that_disagree_each_get_a_model_of_their_own(tmp_path):
    def rows(seed, turn):
        x, y = blobs(120, seed).tensors
        return TensorDataset(x, (y + turn) % 3)

    train, test = ([rows(seed + turn, turn) for turn in range(3)] for seed in (0, 3))
    result = simulate(tmp_path, network(), train, test, PLAIN | TRAINING | {"client.personalise": True})
    assert result.metrics["accuracy"] < 0.45 and min(by_device(result, "personal_metrics")) > 0.85


def faint(seed, scale=1.0):
    x, y = blobs(150, seed).tensors
    return TensorDataset(scale * (x + 20), y)


SITES, TESTS = ([faint(seed, 0.2), *map(faint, range(seed + 1, seed + 4))] for seed in (0, 4))
LOCAL = TRAINING | {"topology.edges": 2, "client.local": ["0.*"]}


def normalised():
    return nn.Sequential(nn.BatchNorm1d(4), network())


@pytest.mark.parametrize("preset", ["fedavg", "default"])
def test_local_statistics_serve_a_shifted_site_and_public_rows_keep_the_shared_model_usable(tmp_path, preset):
    result = simulate(tmp_path, normalised(), SITES, TESTS, LOCAL | {"preset": preset}, public := faint(8))
    assert min(by_device(result, "personal_metrics")) > 0.85 and by_device(result, "device_metrics")[0] < 0.7
    assert {verdict["verdict"] for verdict in verdicts(tmp_path)} == {"kept"} and "withheld" not in result.summary
    mean = fedtier.load(tmp_path, normalised()).module[0].running_mean
    torch.testing.assert_close(mean, public.tensors[0].mean(0), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.local": ["norm*"]}, "matches no parameter or buffer"),
        ({"client.personalise": True, "client.holdout": 0.0}, "needs held-out rows"),
    ],
)
def test_settings_that_could_not_act_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(tmp_path / "run", network(), [blobs(9)], blobs(9), PLAIN | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", ["fedavg", "default"])
def test_with_no_public_rows_only_the_devices_have_whole_models_and_test_rows_steer_nothing(tmp_path, preset):
    model, settings = normalised(), LOCAL | {"preset": preset, "client.holdout": 0.2}
    for name, test in {"none": None, "pooled": TESTS[1], "by device": TESTS}.items():
        result = simulate(tmp_path / name, model, SITES, test, settings)
        assert result.metrics["accuracy"] > 0.85 and "withheld" not in result.summary
        assert history(result.out)[-1]["metrics"]["accuracy"] > 0.8
        assert model_bytes(result.out) == model_bytes(tmp_path / "none")
    assert min(by_device(result, "device_metrics")) > 0.85 and by_device(result, "device_metrics", "rows") == [150] * 4
    with pytest.raises(InputError, match="Use a device's --state"):
        fedtier.load(result.out, model)


def test_compare_scores_no_shared_model_that_lacks_its_statistics(tmp_path):
    options = {"settings": LOCAL, "seeds": 1, "only": ["fedavg", "no-public"], "out": tmp_path}
    with pytest.raises(InputError, match="need public rows"):
        fedtier.compare(normalised(), SITES, TESTS[1], **options)
    assert [entry["name"] for entry in fedtier.compare(normalised(), SITES, TESTS[1], faint(8), **options)] == [
        "fedavg"
    ]


@pytest.mark.slow
def test_flowers_engine_carries_local_values_and_test_rows(tmp_path):
    train, test = ([blobs(40, seed + n, (n, 2)) for n in range(2)] for seed in (0, 2))
    settings, model = PLAIN | {"server.rounds": 3, "client.local": ["2.*"]}, network()
    local, flower = (
        fedtier.simulate(model, train, test, settings=settings, out=tmp_path / engine, engine=engine, progress=False)
        for engine in ("local", "flower")
    )
    torch.testing.assert_close(flower.state_dict(), local.state_dict())
    losses = by_device(flower, "personal_metrics", "loss")
    assert losses == pytest.approx(by_device(local, "personal_metrics", "loss"), rel=1e-4)
    assert losses != by_device(flower, "device_metrics", "loss")

"""`client.local`. On `targets(t)`, a step moves both w and b of the model w·x + b by half of its error."""

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from flwr.client import NumPyClient
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.common.errors import InputError
from fedtier.common.model.layout import Layout
from fedtier.common.model.local import Local
from tests.builders import FULL, PLAIN, blobs, model_bytes, network, targets, tied_network, train_blobs, weight

BIAS = PLAIN | {"client.local": ["bias"], "client.holdout": 0.0}


def line():
    module = nn.Linear(1, 1)
    module.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)})
    return module


@pytest.mark.parametrize(
    ("globs", "message"),
    [(["2.*", "norm*"], r"'norm\*' matches no parameter or buffer .* 0.weight"), (["*"], "nothing would be shared")],
)
def test_globs_that_match_nothing_or_everything_are_refused(globs, message):
    with pytest.raises(InputError, match=message):
        Local.of(Layout.of(network(), ["*"]), globs)


def test_a_tied_weight_is_local_under_either_name():
    local = Local.of(Layout.of(tied_network(), ["*"]), ["2.weight"])
    assert [slot.names for slot in local.parameters] == [("0.weight", "2.weight")]


@pytest.mark.parametrize("edges", [0, 1])
def test_a_device_goes_on_from_its_own_values_also_after_a_restart(tmp_path, edges):
    for rounds, expected in ((1, 4), (2, 4)):  # w and b go to 4, which fits. Had b been lost, w would go on to 6
        settings = BIAS | {"server.rounds": rounds, "topology.edges": edges}
        result = fedtier.simulate(line(), [targets(8)], targets(4), settings=settings, out=tmp_path, progress=False)
        assert (weight(result), result.state_dict()["bias"].item()) == (expected, 0)


def test_a_resumed_run_with_every_rule_gives_the_same_model(tmp_path):
    settings = {"client.local": ["1.*"], "client.density": 0.5, "server.averaging": False}
    for out, rounds in (("whole", FULL["server.rounds"]), ("parts", 1), ("parts", FULL["server.rounds"])):
        train_blobs(tmp_path / out, settings | {"server.rounds": rounds}, model=network(nn.BatchNorm1d(6)))
    assert model_bytes(tmp_path / "whole") == model_bytes(tmp_path / "parts")


def test_your_own_client_is_given_back_its_values_and_sends_none(tmp_path):
    given = []

    class Adding(NumPyClient):
        def fit(self, parameters, config):
            given.append([array.item() for array in parameters])
            return [parameters[0] + 1, parameters[1] + 10], 1, {}

    settings = BIAS | {"server.rounds": 3}
    result = fedtier.simulate(line(), test=targets(3), clients=[Adding()], settings=settings, out=tmp_path)
    assert given == [[0, 0], [1, 10], [2, 20]] and result.state_dict()["bias"].item() == 0


def test_a_device_in_a_flower_app_keeps_them_in_its_state():
    state, arrays = RecordDict(), [np.zeros((1, 1), np.float32), np.zeros(1, np.float32)]
    settings = PLAIN | {"client.local": ["bias"]}
    for _ in range(2):
        arrays, _, _ = fedtier.Device(line(), targets(8), settings=settings, state=state).fit(arrays, {})
        assert [array.item() for array in arrays] == [4, 0]
    assert fedtier.Device(line(), targets(8), settings=settings, state=state).evaluate(arrays, {})[0] == 0
    with pytest.raises(InputError, match=r"state=context\.state"):
        fedtier.Device(line(), targets(8), settings=settings)


@pytest.mark.parametrize("with_public", [False, True])
def test_the_statistics_that_a_device_sends_are_not_its_own(with_public):
    module, (x, y), public = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), blobs(60).tensors, blobs(30, 1)
    settings = PLAIN | {"client.local": ["0.*"], "client.sample": 30 * with_public, "client.tolerance": 1.0}
    device = fedtier.Device(
        module, TensorDataset(x + 100, y), public if with_public else None, settings, None, RecordDict()
    )
    sent = dict(zip(module.state_dict(), device.fit(device.get_parameters({}), {})[0], strict=True))
    assert sent["0.running_mean"] == pytest.approx(public.tensors[0].mean(0).numpy() * with_public, abs=1e-6)
    assert (sent["0.weight"].tolist(), sent["0.num_batches_tracked"]) == ([1] * 4, 0)
    assert (sent["1.weight"] != module[1].weight.detach().numpy()).all()

"""The personal model in a device's --state."""

import json
import shutil

import pytest

import fedtier
from fedtier.common.errors import InputError
from fedtier.common.model.saved import load_saved
from tests.deployment.fleet import Deployment
from tests.deployment.test_delivery import digest, file_of, gets, on_a_line, serve, start_on_file, write_line

PERSONAL = {"client.personalise": True, "client.local": ["5.bias"], "server.rounds": 1, "client.epochs": 1}


def test_a_device_uses_its_personal_model_which_follows_the_shared_one(tmp_path, cli):
    state, rows = tmp_path / "device-0", tmp_path / "rows.csv"

    def error(place):
        return json.loads(cli("evaluate", place, rows).stdout)["rmse"]

    def personal():
        return {file.name: file.read_bytes() for file in state.glob("personal-*")}

    with on_a_line(tmp_path, 0) as fleet:
        write_line(rows, slope=3)
        start_on_file(fleet, "--stay")
        assert serve(fleet, "first", PERSONAL) == 0, fleet.logs()
        model, own, first = fleet.model(), personal(), error(state)
        assert fleet.model("device-0") == model and list(own) == [f"personal-{digest(model)}.safetensors"]
        assert first < error(file_of(fleet)) / 2 and error(file_of(fleet)) == error(tmp_path / "first")
        assert fedtier.load(state).predict([{"x": 5}]) == pytest.approx([15.25], abs=1.5)
        assert load_saved(state).tensors["5.bias"].item() == 0  # so `model.start` takes nothing personal from here

        assert serve(fleet, "second", PERSONAL | {"seed": 1}) == 0, fleet.logs()
        (latest,) = (state / name for name in personal().keys() - own.keys())
        second, content = error(state), latest.read_bytes()
        latest.write_bytes(content[:-1])
        assert serve(fleet, "second", PERSONAL | {"seed": 1}) == 0, fleet.logs()
        assert latest.read_bytes() == content and error(state) == second != first

        assert serve(fleet, "first", PERSONAL) == 0, fleet.logs()
        gets(fleet, model)
        assert error(state) == first and personal().items() > own.items()

        before = personal()
        assert serve(fleet, "bad", PERSONAL | {"client.lr": 1e6, "client.epochs": 9}) == 1, fleet.logs()
        assert error(state) == first and personal() == before

        assert serve(fleet, "plain", {"client.holdout": 0.0}) == 0, fleet.logs()
        assert error(state) == error(tmp_path / "plain") and personal() == own
        shutil.copyfile(file_of(fleet, name="model.previous"), file_of(fleet))
        assert error(state) == first


def test_without_public_rows_a_model_with_local_statistics_predicts_only_on_a_device(tmp_path, cli):
    layers = "nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))"
    (tmp_path / "normed.py").write_text(f"from torch import nn\ndef make(*_, **__):\n    return {layers}\n")
    write_line(rows := tmp_path / "rows.csv")
    settings = {"preset": "fedavg", "data.label": "y", "data.task": "regression", "server.rounds": 3, "client.lr": 0.1}
    with Deployment(tmp_path, 0, 1, settings | {"model.source": "normed:make", "client.local": ["0.*"]}) as fleet:
        start_on_file(fleet, fleet.config)
        fleet.start("server")
        fleet.finish()
    assert fleet.model() == fleet.model("device-0") and fleet.summary()["metrics"]["r2"] > 0.9
    assert json.loads(cli("evaluate", tmp_path / "device-0", rows).stdout)["r2"] > 0.9
    for shared in (fleet.out, file_of(fleet)):
        with pytest.raises(InputError, match="Use a device's --state"):
            fedtier.load(shared)

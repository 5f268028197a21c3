"""Thresholds for alarms, where the server has no rows."""

import pytest

import fedtier
from fedtier.common.model.saved import load_for_use, load_saved
from tests.deployment.fleet import Deployment
from tests.deployment.test_no_rows_at_the_centre import start
from tests.simulation.test_anomalies import pumps, without
from tests.ward import write


@pytest.mark.parametrize("more", [{}, {"data.window": 3}])
def test_a_device_with_rows_enough_has_its_own_threshold(tmp_path, more):
    files = [tmp_path / "large.csv", tmp_path / "small.csv"]
    write(files[0], without(pumps(2000), "pump"))
    write(files[1], without(without(pumps(120, seed=1), "pump"), "label"))
    with Deployment(tmp_path, 1, 2, {"data.task": "anomaly", "data.alarms": 0.05, "server.rounds": 2} | more) as fleet:
        start(fleet, files)
        fleet.finish(*fleet.names)
    assert "has its own alarm threshold" in fleet.log("device-0") and "personal model" not in fleet.log("device-0")
    summary = fleet.summary()
    assert fleet.model() == fleet.model("device-0") == fleet.model("device-1")
    assert load_saved(fleet.out).threshold == summary["threshold"] == load_for_use(tmp_path / "device-1").threshold
    assert summary["device_thresholds"] == {"device-0": load_for_use(tmp_path / "device-0").threshold}
    rows = [{"flow": 0, "pressure": 0}] * 3 + [{"flow": 2, "pressure": -2}]
    assert fedtier.load(tmp_path / "device-0").predict(rows) == [0, 0, 0, 1]

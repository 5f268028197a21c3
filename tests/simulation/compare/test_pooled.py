import numpy as np
import pytest

import fedtier
from fedtier.common.errors import InputError
from fedtier.common.training.baselines import Schedule
from fedtier.simulation.compare import pooled
from tests.ward import write


def compared(tmp_path, columns, only):
    write(tmp_path / "rows.csv", columns)
    settings = {"data.source": str(tmp_path / "rows.csv"), "topology.devices": 4}
    return fedtier.compare(settings=settings, seeds=1, only=only, out=tmp_path / "out", progress=False)[0]["metrics"]


def test_the_pooled_model_stops_before_it_learns_the_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(pooled, "schedule_alone", lambda *_: Schedule(900, 0.0))  # which would learn every row by heart
    x = np.random.default_rng(0).normal(size=(11, 1000))
    metrics = compared(tmp_path, {f"x{i}": x[i] for i in range(10)} | {"label": x[0] + x[10]}, ["pooled"])
    assert metrics["rmse"] < 1.15  # the noise alone makes it 1


def test_trees_learn_steps_in_amounts_and_in_classes(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 600))
    assert compared(tmp_path, {"x": x[0], "label": 10 * (x[0] > 0) + x[1]}, ["trees"])["rmse"] < 1.5
    (other := tmp_path / "classes").mkdir()
    metrics = compared(other, {"x": x[0], "label": np.where(x[0] > 1, "leak", "ok")}, ["trees"])
    assert min(metrics["balanced_accuracy"], metrics["pr_auc"]) > 0.9


def test_trees_are_refused_for_images(tmp_path):
    with pytest.raises(InputError, match="trees needs a table"):
        fedtier.compare(settings={"data.source": "digits"}, seeds=1, only=["trees"], out=tmp_path)

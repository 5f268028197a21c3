import numpy as np
import pytest

from tests.data.trials import save
from tests.ward import rows_of, succeed, train


def test_devices_with_one_class_each_learn_both_despite_an_id_and_an_empty_column(cli):
    rng = np.random.default_rng(0)
    for number, (name, centre, rows) in enumerate([("ill", 2, 60), ("well", -2, 200), ("well", -2, 200)]):
        columns = {"id": np.arange(rows) + 1000 * number, "x": rng.normal(centre, 0.5, rows), "gone": ["?"] * rows}
        save(f"fleet/{number}.csv", columns | {"label": [name] * rows})
    assert train(cli, {"data.source": "fleet", "server.rounds": 4})["recall"] == {"ill": 1, "well": 1}
    save("new.csv", {"x": [2, -2]})
    assert [row["prediction"] for row in rows_of(succeed(cli, "predict", "run", "new.csv").stdout)] == ["ill", "well"]


def test_class_weights_find_a_rare_class_that_unweighted_training_gives_up(cli):
    rng = np.random.default_rng(0)
    rare = np.arange(3000) % 30 == 0
    save("all.csv", {"x": rng.normal(1.5 * rare), "label": np.where(rare, "rare", "usual")})
    settings = {"data.source": "all.csv", "topology.devices": 3, "server.rounds": 4}
    # A threshold midway between the two bells gives Φ(0.75) = 0.77.
    assert train(cli, settings)["balanced_accuracy"] == pytest.approx(0.77, abs=0.1)
    assert train(cli, settings | {"data.balance": False, "preset": "fedavg"}, "plain")["recall"]["rare"] < 0.2


def test_regression_reaches_the_noise_in_the_labels_units(cli):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    save("all.csv", {"x": x, "label": 50_000 + 1000 * x + rng.normal(0, 200, 1000)})
    metrics = train(cli, {"data.source": "all.csv", "topology.devices": 3, "server.rounds": 6})
    assert metrics["rmse"] == pytest.approx(200, rel=0.3) and metrics["r2"] > 0.9

from collections import Counter

import pytest
from sklearn.datasets import load_digits

from fedtier.common.config.loading import load_settings
from fedtier.data.trial import load_trial


@pytest.mark.parametrize("skew", [{"data.dirichlet": 0.3}, {"data.labels": 2}])
def test_pools_devices_and_test_hold_each_of_scikit_learns_digits_exactly_once(skew):
    given = {"data.source": "digits", "data.public": 200, "topology.devices": 7, "topology.edges": 3}
    trial = load_trial(load_settings(None, given | skew))
    pools = [trial.pools.shared, trial.pools.edge_held, trial.pools.server_held]
    found = Counter(
        (*x.flatten().tolist(), int(y))
        for part in [*pools, trial.test, *trial.devices.values()]
        for x, y in zip(part.x, part.y, strict=True)
    )
    assert found == Counter((*x, y) for x, y in zip(*load_digits(return_X_y=True), strict=True))
    assert set(found.values()) == {1}
    assert [pool.y.bincount().tolist() for pool in pools] == [[10] * 10, [5] * 10, [5] * 10]
    assert sorted(map(len, trial.edges.values())) == [2, 2, 3]
    assert sorted(name for members in trial.edges.values() for name in members) == sorted(trial.devices)


def test_the_test_rows_are_the_same_under_every_seed():
    one, two = (load_trial(load_settings(None, {"data.source": "digits", "seed": seed})) for seed in (0, 1))
    assert one.test.x.equal(two.test.x)
    assert not one.pools.shared.x.equal(two.pools.shared.x)

import json
import math

import numpy as np
import pytest
import torch

import fedtier
from fedtier.client.local import fixed_steps
from fedtier.common.task.examples import Examples, Pools
from fedtier.common.task.schema import Feature, Schema
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.decay import MOST_DECAY, effective_rows
from fedtier.data.schedule import STEPS, UNKNOWN_DECAY, suited, without_whitening_of_noise
from fedtier.data.trial import Trial, load_trial
from tests.builders import blobs, network
from tests.data.trials import save, settings_of

TABLE = TaskSpec((1,), ("a", "b"), schema=Schema(features=(Feature("x", "number"),)))


def client_for(sizes, others=(), spec=TABLE, every=2):
    none, *devices = (Examples(torch.zeros(size, 1), (torch.arange(size) % every).clamp(max=1)) for size in (0, *sizes))
    trial = Trial(spec, none, Pools(none, none, none), {str(i): rows for i, rows in enumerate(devices)}, {})
    return suited(settings_of({"client.batch": 10} | dict(others)), trial).client


def test_a_rare_class_makes_a_data_set_small():
    y = torch.tensor([0] * 90 + [2] * 10)
    # Kish's size, (Σw)² / Σw², with weights of 1/90 and 1/10.
    assert (effective_rows(y, True), effective_rows(y, False)) == (pytest.approx(36), 100)


def test_decay_falls_with_the_rows():
    assert client_for([20]).decay == MOST_DECAY
    assert client_for([2000]).decay == pytest.approx(10 * client_for([20_000]).decay)
    assert client_for([]).decay == UNKNOWN_DECAY


def test_small_devices_make_whole_passes_and_large_ones_a_fixed_number_of_steps():
    least, most = STEPS
    found = [client_for([rows] * 2) for rows in (5 * least, 10 * most, 10 * most + 10)]
    assert [(client.epochs, client.steps) for client in found] == [(2, None), (1, None), (None, most)]


@pytest.mark.parametrize("preset", ["default", "lean"])
@pytest.mark.parametrize("others", [1, 3, 9])
@pytest.mark.parametrize("rows", [30, 400, 1500, 2500])
def test_a_device_with_ten_times_the_rows_takes_no_more_steps_than_a_fleet_without_it(preset, others, rows):
    alike, unlike = (client_for([rows] * others + [last], {"preset": preset}) for last in (rows, 10 * rows))
    with_sample = math.ceil(rows * (1 + alike.mix))
    assert alike.steps or not fixed_steps(alike, with_sample)  # devices of one size still make whole passes
    assert fixed_steps(unlike, 10 * rows) == (alike.steps or alike.epochs * math.ceil(with_sample / alike.batch))


def test_other_presets_and_the_users_epochs_have_no_bound():
    for others in ({"preset": "fedavg"}, {"client.epochs": 1}):
        assert not fixed_steps(client_for([400, 400, 4000], others), 4000)


def test_the_users_choices_and_other_models_are_left_alone():
    chosen = client_for([100], {"client.steps": 3, "client.decay": 0.0})
    assert (chosen.steps, chosen.epochs, chosen.decay) == (3, None, 0)
    for client in (
        client_for([100], {"model.source": "mine:model"}),
        client_for([100], spec=TaskSpec((1,), ("a", "b"))),
    ):
        assert (client.steps, client.epochs, client.decay) == (None, None, None)


def test_much_data_in_short_visits_gets_a_higher_rate_unless_one_is_set():
    usual = settings_of({}).client.lr
    assert client_for([300] * 20).lr > usual
    assert client_for([300] * 5).lr == client_for([1000] * 20).lr == usual
    assert client_for([300] * 20, {"client.lr": usual}).lr == usual


def test_a_rare_class_keeps_the_usual_rate_however_many_rows_there_are():
    spec = TaskSpec((1,), ("a", "b"), schema=TABLE.schema, shares=(0.1, 0.9))
    assert client_for([300] * 100, spec=spec, every=10).lr == settings_of({}).client.lr  # 10,800 effective rows
    assert client_for([300] * 100, spec=spec).lr > settings_of({}).client.lr


def forecast_client(folder, led, others=()):
    """The label is a random walk. If it is `led`, another column has its value three rows earlier."""
    walk, unrelated = np.random.default_rng(0).normal(size=(2, 6003)).cumsum(1).round(3)
    columns = {"time": range(6000), "x": (walk if led else unrelated)[3:], "y": walk[:-3]}
    data = {"source": save(folder / "log.csv", columns), "label": "y", "window": 4, "horizon": 3}
    settings = settings_of(others, **data)
    trial = load_trial(settings)
    return without_whitening_of_noise(suited(settings, trial), trial).client


def test_a_forecast_that_another_column_explains_is_whitened_and_decays_less_than_a_random_walk(tmp_path):
    led, alone = (forecast_client(tmp_path, led) for led in (True, False))
    assert led.whiten and not alone.whiten and led.decay < alone.decay / 10


def test_a_noisy_forecast_is_whitened_if_the_user_asks_for_that(tmp_path):
    assert forecast_client(tmp_path, False, {"client.whiten": True}).whiten


def test_a_forecasts_rate_falls_as_its_visits_get_longer_unless_one_is_set(tmp_path):
    others = [{}, {"topology.devices": 2, "client.batch": 4}, {"client.lr": 0.01}, {"data.public": 0}]
    short, long, given, unchecked = (forecast_client(tmp_path, False, more).lr for more in others)
    assert (short, long, given, unchecked) == (0.05, 0.02, 0.01, 0.02)


@pytest.mark.parametrize(
    ("optimizer", "given", "expected"),
    [
        (torch.optim.Adam, {}, (0.5, 3, 1.0)),
        (torch.optim.Adam, {"client.density": 0.1}, (0.1, 3, 1.0)),
        (torch.optim.Adam, {"client.density": 0.025, "client.bits": 2}, (0.025, 2, 1.0)),
        (torch.optim.Adam, {"preset": "lean"}, (0.002, 2, 0.06)),
        (torch.optim.SGD, {}, (0.025, 2, 0.16)),
    ],
)
def test_a_tasks_own_adam_is_compressed_as_adamw_is(tmp_path, optimizer, given, expected):
    class Own(fedtier.Task):
        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

        def optimizer(self, parameters):
            return optimizer(parameters, 0.01)

    settings = {"server.rounds": 1, "topology.devices": 2, "topology.edges": 0} | given
    fedtier.simulate(network(), blobs(40), blobs(20), blobs(20), task=Own(), settings=settings, out=tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (stored["client.density"], stored["client.bits"], stored["server.density"]) == expected

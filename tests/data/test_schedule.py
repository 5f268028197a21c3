import pytest
import torch

from fedtier.common.task.examples import Examples, Pools
from fedtier.common.task.schema import Feature, Schema
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.decay import MOST_DECAY, effective_rows
from fedtier.data.schedule import STEPS, UNKNOWN_DECAY, suited
from fedtier.data.trial import Trial
from tests.data.trials import settings_of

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

"""A linear model of 4×4 images with two classes, whose last pixel is dark on every held row."""

import pytest
import torch

import fedtier
from fedtier.common.aggregation.scoring import validation_set
from fedtier.common.aggregation.triggers import TriggerCheck
from fedtier.common.compression.update import Update, sparse
from fedtier.common.model.architectures import mlp
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec


def pull(changes, form=lambda update: update, pixel_max=200):
    """`changes` are by (class, pixel)."""
    model = Model(mlp((1, 4, 4), 2, ()), TaskSpec((1, 4, 4), ("a", "b"), pixel_max=pixel_max))
    x = torch.full((6, 1, 4, 4), 100, dtype=model.spec.dtype)
    x[..., -1, -1] = 0
    values = torch.zeros(model.layout.size)
    for (label, pixel), value in changes.items():
        values[16 * label + pixel] = value
    scorer = validation_set(model, model.initial, Examples(x, torch.arange(6) % 2))
    return TriggerCheck(scorer).pull(form(Update(values, None, model.initial.buffers)))


@pytest.mark.parametrize("form", [lambda update: update, sparse])
def test_the_pull_is_what_lighting_the_unexplained_pixel_adds_to_one_class_over_the_mean(form):
    assert pull({(0, 15): 3.0, (1, 15): -1.0, (0, 2): 5.0}, form) == pytest.approx(2.0)


def test_an_update_that_leans_on_a_pixel_which_the_rows_show_has_no_pull():
    assert pull({(0, 2): 3.0}) == pull({}) == 0


def test_a_column_that_the_held_rows_of_a_table_lack_is_no_trigger():
    assert pull({(0, 15): 3.0}, pixel_max=None) == 0


@pytest.mark.parametrize(("screen", "least", "most"), [(True, 0, 0.1), (False, 0.5, 1)])
def test_screening_stops_a_backdoor_in_digits(tmp_path, screen, least, most):
    attack = {"attack.kind": "backdoor", "attack.fraction": 0.3, "edge.screen": screen, "server.screen": screen}
    metrics = fedtier.simulate(settings=attack | {"server.rounds": 5}, out=tmp_path, progress=False).metrics
    assert least <= metrics["attack_success"] <= most
    assert metrics["accuracy"] > 0.8

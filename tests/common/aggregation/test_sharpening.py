import math

import msgspec
import pytest
import torch
from torch import nn

from benchmarks.rare_class import excess
from fedtier.common.aggregation import sharpening
from fedtier.common.aggregation.steps import Round, State
from fedtier.common.config.settings import Server, Settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.messages import RoundId
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec

RARE = TaskSpec((1,), ("usual", "rare"), shares=(0.96, 0.04))


def rows_of(times):
    """The input's sign gives the class in nine rows of ten, so the true log odds are ±log 9."""
    x = torch.tensor([-1.0] * 9 + [1, -1] + [1] * 9)[:, None]
    return Examples(x.repeat(times, 1), (torch.arange(20) // 10).repeat(times))


def sharpened(slope, offset, monkeypatch, *more, spec=RARE, number=30, rows=None, train=("*",)):
    """The slope and the offset of the log odds afterwards."""
    monkeypatch.setattr(sharpening, "follows_data", lambda *_: True)
    module, rows = nn.Sequential(nn.Linear(1, 2), *more), rows_of(100) if rows is None else rows
    module[0].weight.data, module[0].bias.data = torch.tensor([[0.0], [slope]]), torch.tensor([0.0, offset])
    model = Model(module, spec, train)
    state = State(model.initial)
    round = Round(RoundId(number), "server", Settings(server=Server(rounds=30)), model, state, rows.none())
    after = sharpening.Sharpen(rows)(round, state, {}).state
    assert after.weights is state.weights
    return after.chosen and after.chosen.parameters.view(2, 2).diff().flatten().tolist()


@pytest.mark.parametrize(("slope", "offset"), [(1.5, 0.0), (1.5, -0.4), (math.log(9), 0.0), (3.0, 0.5)])
def test_the_model_gets_the_true_odds(slope, offset, monkeypatch):
    assert sharpened(slope, offset, monkeypatch) == pytest.approx([math.log(9), 0], abs=0.1)


def test_a_few_rows_move_the_model_only_a_little(monkeypatch):
    slope, offset = sharpened(1.1, -1.0, monkeypatch, rows=rows_of(1))
    assert 1.1 <= slope < 1.6 and -1 < offset < -0.4


def test_a_class_without_public_rows_keeps_its_offset():
    outputs, y = torch.tensor([[1.0, 0, 5], [0, 1, 5]]), torch.tensor([0, 1])
    factor, offsets = sharpening.fitted(outputs, y, torch.tensor([0.9, 0.09, 0.01]))
    assert factor >= 1 and offsets.isfinite().all() and offsets[2] == 0


def test_earlier_rounds_even_classes_and_models_without_a_last_linear_layer_are_left_alone(monkeypatch):
    assert sharpened(1.0, 0.0, monkeypatch, number=29) is None
    assert sharpened(1.0, 0.0, monkeypatch, spec=msgspec.structs.replace(RARE, shares=(0.5, 0.5))) is None
    assert sharpened(1.0, 0.0, monkeypatch, nn.Tanh()) is None


def test_a_rare_class_of_a_table_gets_its_share_of_the_probability():
    assert abs(excess(0) + excess(1)) / 2 < 0.1


@pytest.mark.parametrize("trained", ["0.bias", "0.weight"])
def test_a_model_that_trains_only_one_tensor_is_left_alone(trained, monkeypatch):
    assert sharpened(1.0, -1.0, monkeypatch, train=[trained]) is None

"""Which buffers travel, and which layers stay in eval()."""

import pytest
import torch
from torch import nn

import fedtier
from tests.builders import history, network, train_blobs


class Encoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(5000, 6, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return x + self.table[0]


class Counting(nn.Module):
    """Writes its second buffer only in every third step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("thirds", torch.tensor(0.0))

    def forward(self, x):
        if self.training:
            self.steps += 1
            if self.steps % 3 == 0:
                self.thirds += 1
        return x


def test_a_constant_buffer_does_not_travel_in_the_rounds_and_is_saved(tmp_path):
    result = train_blobs(tmp_path, model=network(Encoded()))
    assert max(max(v["bytes_up"], v["bytes_down"]) for line in history(tmp_path)[1:] for v in line["verdicts"]) < 1000
    assert torch.equal(result.state_dict()["1.table"], Encoded().table) and result.summary["parameters"] == 51


def test_a_buffer_that_is_seldom_written_travels_with_its_layers_counter(tmp_path):
    state = train_blobs(tmp_path, {"edge.steps": 0}, model=network(Counting())).state_dict()
    assert (state["1.steps"], state["1.thirds"]) == (18, 6)


def test_a_buffer_that_moves_only_after_the_trial_step_is_not_lost_in_silence(tmp_path):
    class Late(Encoded):
        def forward(self, x):
            if self.training and len(x) == 8:
                self.table.data[0] += 1
            return super().forward(x) + 0 * x.sum().item()

    with pytest.raises(fedtier.InputError, match=r"1\.table"):
        train_blobs(tmp_path, model=network(Late()))


@pytest.mark.parametrize(
    ("prepare", "moves"),
    [
        pytest.param(lambda model: model[1].requires_grad_(False).eval(), False, id="frozen and in eval"),
        pytest.param(lambda model: model[1].eval(), False, id="singled out"),
        pytest.param(lambda model: model.eval()[1].requires_grad_(False), False, id="frozen in a model in eval"),
        pytest.param(lambda model: model.eval(), True, id="the whole model arrives in eval"),
        pytest.param(lambda model: model[1].requires_grad_(False), True, id="frozen but training"),
    ],
)
def test_batchnorm_keeps_its_statistics_only_where_the_user_has_fixed_them(tmp_path, prepare, moves):
    prepare(model := network(nn.BatchNorm1d(6)))
    state = train_blobs(tmp_path, model=model).state_dict()
    assert bool(state["1.running_mean"].any()) == bool(state["1.num_batches_tracked"]) == moves

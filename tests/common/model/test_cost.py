import pytest
import torch
from torch import nn

from fedtier.common.model.cost import multiplications
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.head = nn.Embedding(1000, 4), nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 2)
        self.lstm.requires_grad_(False)

    def forward(self, x):
        return self.head(self.lstm(self.words(x.long()))[0].mean(1))


@pytest.mark.parametrize(
    ("make", "shape", "expected"),
    [
        (lambda: nn.Linear(7, 2), (7,), 14),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 2)), (1, 6, 6), 528),
        (Recurrent, (9,), 9 * 4 * 5 * (4 + 5) + 10),
    ],
    ids=["linear", "convolution", "frozen LSTM"],
)
def test_a_weight_counts_once_for_each_place_at_which_it_is_applied(make, shape, expected):
    rows = Examples(torch.ones(1, *shape), torch.zeros(1, dtype=torch.int64))
    assert multiplications(Model(make(), TaskSpec(shape, ("a", "b"))), rows) == expected

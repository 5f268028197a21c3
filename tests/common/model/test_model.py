"""Models that users bring, which do what the built-in ones never do."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedtier.common.aggregation.scoring import validation_set
from fedtier.common.compression.update import difference
from fedtier.common.config.settings import Settings
from fedtier.common.errors import InputError
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.seeds import Stream
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.baselines import trained_alone
from fedtier.common.training.job import Job
from fedtier.common.training.trainer import train
from tests.builders import blobs, network, tied_network

CLASSES = ("a", "b", "c")


class Around(nn.Module):
    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers or [network()])

    def forward(self, x):
        return self.call(x, *self.layers)


def embedding(**options):
    return nn.Sequential(nn.Embedding(9, 2, **options), nn.Flatten(), nn.Linear(8, 3))


MEASURED = {
    "writes to its input": lambda: Around(lambda x, net: net(x.sub_(1))),
    "adds in place to what has no weights": lambda: Around(lambda x, net: (2 * x[:, :3]).add_(net(x))),
    "checkpointed": lambda: Around(lambda x, net: checkpoint(net, x, use_reentrant=False)),
    "gives float64": lambda: Around(lambda x, net: net(x).double()),
    "has unused weights": lambda: Around(lambda x, net, _: net(x), network(), nn.Linear(2, 2)),
    "lstm": lambda: Around(lambda x, lstm: lstm(x[..., None])[0][:, -1], nn.LSTM(1, 3, batch_first=True)),
}
OF_TOKENS = {"writes to its weights": lambda: embedding(max_norm=0.5), "sparse": lambda: embedding(sparse=True)}


@pytest.mark.parametrize("kind", [*MEASURED, *OF_TOKENS])
def test_an_unusual_model_trains_and_scores_as_in_torch_and_changes_nothing_shared(kind):
    with Stream(0):
        module, (x, y) = (MEASURED | OF_TOKENS)[kind](), blobs(8).tensors
        x = torch.randint(9, x.shape) if kind in OF_TOKENS else x
    model, rows = (
        Model(copy.deepcopy(module), TaskSpec((4,), CLASSES, integers=kind in OF_TOKENS)),
        Examples(x.clone(), y),
    )
    received = model.initial.parameters.clone()
    ends = [end.weights for end in train([Job(model, model.initial, rows, [np.arange(8)], 0.1)] * 4)]
    scored = validation_set(model, model.initial, rows).outputs([difference(end, model.initial) for end in ends])
    nn.functional.cross_entropy(module(x.clone()), y).backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    torch.testing.assert_close(scored, module(x.clone()).float().T.expand(4, -1, -1))

    trained = ends[0].parameters.clone()
    for weights in (model.initial, ends[0]):
        outputs_of(model, weights, rows.x)
    assert torch.equal(rows.x, x)
    assert torch.equal(model.initial.parameters, received) and torch.equal(ends[0].parameters, trained)


def test_a_model_that_cannot_be_trained_is_refused_at_the_start():
    with pytest.raises(InputError, match="a trial step"):
        Model(Around(lambda x, net: net(x).detach()), TaskSpec((4,), CLASSES))


def test_tied_weights_train_alone_as_one_layer_that_is_used_twice(monkeypatch):
    monkeypatch.setattr("fedtier.common.training.baselines.steps_for", lambda *_: 5)
    tied, rows = tied_network(), Examples(*blobs(12).tensors)
    tied[2].bias = tied[0].bias
    twice = Around(lambda x, first, last: last(first(first(x).tanh()).tanh()), *copy.deepcopy([tied[0], tied[4]]))
    found, expected = (trained_alone(Model(m, TaskSpec((4,), CLASSES)), rows, Settings(), "a") for m in (tied, twice))
    torch.testing.assert_close(found.parameters, expected.parameters)


def test_a_model_that_packs_sequences_is_not_tried_on_padding_alone():
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.lstm = nn.Embedding(5, 2), nn.LSTM(2, 2, batch_first=True)

        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(self.words(x), (x > 0).sum(1), True, False)
            return self.lstm(packed)[1][0][0]

    model = Model(module := Packing(), TaskSpec((3,), ("a", "b"), integers=True))
    x = torch.tensor([[4, 2, 0], [1, 0, 0]])
    torch.testing.assert_close(outputs_of(model, model.initial, x), module(x).detach())

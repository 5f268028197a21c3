import pytest
import torch
from torch import nn

import fedtier
from fedtier.common.aggregation import unlearning
from fedtier.common.aggregation.steps import Round, State
from fedtier.common.aggregation.unlearning import Unlearn
from fedtier.common.config.settings import Client, Server, Settings
from fedtier.common.model.model import Model
from fedtier.common.protocol.messages import RoundId
from fedtier.common.runtime.seeds import global_states
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from tests.builders import model_bytes
from tests.deployment.fleet import Deployment

SPEC = TaskSpec((1, 3, 7), ("a", "b"))
DIGITS = {
    "data.source": "digits",
    "data.public": 300,
    "topology.edges": 0,
    "topology.devices": 10,
    "server.rounds": 10,
    "client.steps": 40,
    "server.unlearn": True,
    "attack.kind": "backdoor",
    "attack.fraction": 0.3,
}


def votes(rows):
    """Twenty inputs hint at the class. The last is 0 in all but one row."""
    y = torch.arange(rows) % 2
    x = (2 * y[:, None] - 1) + torch.randn(rows, 21, generator=torch.Generator().manual_seed(0)) / 2
    x[:, -1] = (torch.arange(rows) == 0).float()
    return Examples(x.view(-1, *SPEC.shape), y)


def voter(backdoor):
    """It adds the hints up. The last input adds `backdoor` for the first class."""
    module = nn.Linear(21, 2, bias=False)
    module.weight.data = torch.tensor([[-0.05] * 20 + [backdoor], [0.05] * 20 + [0.0]])
    return nn.Sequential(nn.Flatten(), module)


def repaired(model, rows, number=30, steps=10_000):
    settings, state = Settings(server=Server(rounds=30), client=Client(steps=steps)), State(model.initial)
    round = Round(RoundId(number), "server", settings, model, state, rows.none())
    after = Unlearn(rows)(round, state, {}).state
    assert after.weights is state.weights
    return after.chosen and after.chosen.parameters


def test_a_trigger_is_unlearnt_repeatably_and_the_rest_is_kept():
    model, rows, before = Model(voter(4.0), SPEC), votes(200), global_states()
    weight = repaired(model, rows).view(2, 21)
    assert global_states() == before
    marked = rows.x.flatten(1).index_fill(1, torch.tensor(20), 1.0)
    assert not model.module(marked).argmax(1).any()
    assert torch.equal((marked @ weight.T).argmax(1), rows.y)
    assert torch.equal(repaired(model, rows), weight.flatten())


def test_a_model_that_no_mark_turns_is_left_as_it_is():
    assert repaired(Model(voter(0.0), SPEC), votes(200)) is None


@pytest.mark.parametrize(("rows", "number", "steps"), [(98, 30, 10_000), (200, 29, 10_000), (200, 30, 20)])
def test_few_rows_earlier_rounds_and_short_runs_are_left_alone(rows, number, steps):
    assert repaired(Model(voter(4.0), SPEC), votes(rows), number, steps) is None


def test_tables_tokens_regression_and_own_tasks_are_left_alone():
    class Own(fedtier.Task):
        def loss(self, model, batch):
            return model(batch[0]).square().sum(1)

    tokens = nn.Sequential(nn.Embedding(5, 2), nn.Flatten())
    assert unlearning.suits(Model(voter(0.0), SPEC))
    assert not unlearning.suits(Model(tokens, TaskSpec((1, 1, 1), ("a", "b"), integers=True)))
    assert not unlearning.suits(Model(voter(0.0), TaskSpec((21,), ("a", "b"))))
    assert not unlearning.suits(Model(nn.Sequential(nn.Flatten(), nn.Linear(21, 1)), TaskSpec(SPEC.shape, ())))
    assert not unlearning.suits(Model(voter(0.0), SPEC, task=Own()))


def test_a_model_without_gradients_for_its_inputs_is_left_alone():
    class Rounding(nn.Embedding):
        def forward(self, x):
            return super().forward((x.sum((1, 2, 3)) > 0).long())

    assert repaired(Model(Rounding(2, 2), SPEC), votes(200)) is None


def test_batchnorm_keeps_its_statistics():
    model = Model(nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), voter(4.0)), SPEC)
    rows = votes(200)
    assert torch.equal(unlearning.unlearnt(model, model.initial, rows.x, rows.y, 80).buffers, model.initial.buffers)


def test_a_repair_that_would_cost_accuracy_is_dropped(monkeypatch, caplog):
    monkeypatch.setattr(unlearning, "_train", lambda replica, *_: replica.parameters[0].data.neg_())
    assert repaired(Model(voter(4.0), SPEC), votes(200)) is None
    assert "would cost too much accuracy" in caplog.text


def test_a_backdoor_in_digits_is_removed_and_the_run_still_extends_exactly(tmp_path):
    def train(out, rounds):
        lines, settings = [], DIGITS | {"server.rounds": rounds}
        result = fedtier.simulate(settings=settings, out=tmp_path / out, progress=False, on_round=lines.append)
        return result.metrics, [line["metrics"] for line in lines]

    last, earlier = train("whole", 10)
    assert last["attack_success"] < 0.15 and earlier[-2]["attack_success"] > 0.8
    assert last["accuracy"] > earlier[-2]["accuracy"] - 0.02
    assert train("parts", 9)[0]["attack_success"] < 0.15
    for _ in range(2):  # the second time, the run is finished already
        assert train("parts", 10)[0] == last
        assert model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


def test_deployed_devices_get_the_repaired_model(tmp_path):
    settings = {"server.rounds": 2, "server.unlearn": True, "data.public": 300, "client.steps": 50}
    with Deployment(tmp_path, 1, 2, settings, constants={"WORKS": -1.0, "SEARCH_STEPS": 4}) as fleet:
        fleet.start()
        fleet.finish()
        assert "unlearnt the small marks" in fleet.log("server")
        assert all(fleet.model(device) == fleet.model() for device in fleet.devices)


@pytest.mark.parametrize("prepared", [lambda x: x // 0.25, lambda x: torch.from_numpy(x.numpy())])
def test_a_model_that_cannot_be_differentiated_by_its_inputs_does_not_end_the_run(prepared, caplog):
    module = voter(4.0)
    module.register_forward_pre_hook(lambda _, inputs: prepared(*inputs))
    assert repaired(Model(module, SPEC), votes(200)) is None
    assert "could not be searched" in caplog.text

"""Models, rows and fleets that are small enough to work out on paper."""

import json

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from torch import nn
from torch.utils.data import TensorDataset

import fedtier

# Plain FedAvg with every value that the arithmetic depends on, so that no test leans on a default.
PLAIN = {
    "preset": "fedavg",
    "seed": 0,
    "topology.edges": 0,
    "topology.fraction": 1.0,
    "server.rounds": 1,
    "edge.rounds": 1,
    "client.steps": 1,
    "client.batch": 64,
    "client.lr": 0.25,
    "client.momentum": 0.0,
}
# Every rule switched on.
FULL = PLAIN | {
    "topology.edges": 2,
    "topology.devices": 4,
    "server.rounds": 3,
    "server.keep": "auto",
    "server.momentum": 0.5,
    "edge.rounds": 2,
    "edge.steps": 2,
    "client.steps": 3,
    "client.batch": 8,
    "client.lr": 0.05,
    "client.l1": 0.01,
    "client.sample": 6,
    "client.tolerance": 0.5,
}


def scalar(weight=0.0):
    """The model w·x. On `targets(t)` its loss is (w − t)², so a step at rate 0.25 takes w halfway to t."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.constant_(module.weight, weight)
    return module


def targets(value, rows=8):
    return TensorDataset(torch.ones(rows, 1), torch.full((rows,), float(value)))


def blobs(rows, seed=0, classes=(0, 1, 2)):
    """Four inputs a row, of which the label's own stands out."""
    y = torch.tensor(classes)[torch.arange(rows) % len(classes)]
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x + 3 * nn.functional.one_hot(y, 4), y)


def network(*middle):
    """A classifier for `blobs`, the same every time, with `middle` after its hidden layer of 6."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def tied_network():
    """Layers 0 and 2 share their weight."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    module[2].weight = module[0].weight
    return module


def train_scalar(out, devices, settings=(), *, start=0.0, public=None):
    return fedtier.simulate(
        scalar(start), devices, targets(0), public, settings=PLAIN | dict(settings), out=out, progress=False
    )


def train_blobs(out, settings=(), *, model=None, train=None, public=None, test=None):
    return fedtier.simulate(
        network() if model is None else model,
        blobs(96, 1) if train is None else train,
        blobs(60, 2) if test is None else test,
        blobs(48, 3) if public is None else public,
        settings=FULL | dict(settings),
        out=out,
        progress=False,
    )


def weight(result):
    return result.state_dict()["weight"].item()


def model_bytes(out):
    return (out / "model.safetensors").read_bytes()


def history(out):
    """Its lines, without their wall times."""
    lines = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if not key.endswith("seconds")} for line in lines]


def verdicts(out):
    return [verdict for line in history(out) for verdict in line["verdicts"]]


def assignments(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]


class Clients:
    """A Grid of ordinary Flower clients, nodes 101 and up. Each maps a state dict to (state dict, examples)."""

    def __init__(self, *clients, order=list):
        self._clients, self._order = dict(enumerate(clients, 101)), order
        self.replies = []

    def get_node_ids(self):
        return self._order(self._clients)

    def send_and_receive(self, messages, *, timeout=None):
        replies = self._order([self._reply(message) for message in messages])
        self.replies += replies
        return replies

    def _reply(self, message):
        state, examples = self._clients[message.metadata.dst_node_id](message.content["arrays"].to_torch_state_dict())
        content = RecordDict({"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": examples})})
        return Message(content, reply_to=message)


def sends(value, examples=1):
    """A client of `scalar` that always answers with this weight."""
    return lambda state: ({"weight": torch.tensor([[float(value)]])}, examples)


def shifts(seed, examples=1):
    """A client that adds its own fixed noise to whatever it receives."""

    def client(state):
        rng = torch.Generator().manual_seed(seed)
        return {name: t + 0.1 * torch.randn(t.shape, generator=rng) for name, t in state.items()}, examples

    return client


def start(strategy, module, grid, rounds=1):
    """Run a strategy as Flower does. The final state dict, and the last round's count of each verdict."""
    result = strategy.start(grid, ArrayRecord(module.state_dict()), num_rounds=rounds)
    return result.arrays.to_torch_state_dict(), dict(result.train_metrics_clientapp[rounds])


def serve(clients, settings=(), *, begin=0.0, target=0.0, rounds=1):
    """The server alone on `scalar`, scoring by (w − target)². The final weight, and the verdicts' counts."""
    strategy = fedtier.ServerStrategy.alone(scalar(), targets(target, 40), PLAIN | dict(settings))
    state, counts = start(strategy, scalar(begin), Clients(*clients), rounds)
    return state["weight"].item(), counts

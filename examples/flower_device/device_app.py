"""Flower's own FedAvg on scikit-learn's digits, with fedtier.Device as every client."""

import torch
from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedtier


def new_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def datasets():
    """The test, public and private rows."""
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    return random_split(digits, [300, 200, 1297], torch.Generator().manual_seed(0))


def client_fn(context: Context):
    _, public, private = datasets()
    share = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    settings = {"client.epochs": 2, "client.lr": 0.1, "client.momentum": 0.9}
    return fedtier.Device(new_model(), TensorDataset(*private[share]), public, settings).to_client()


def evaluate(server_round, arrays, config):
    model, (x, y) = new_model(), datasets()[0][:]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    logits = model(x)
    accuracy = (logits.argmax(1) == y).float().mean().item()
    print(f"round {server_round}: test accuracy {accuracy:.3f}")
    return nn.functional.cross_entropy(logits, y).item(), {"accuracy": accuracy}


def server_fn(context: Context):
    torch.manual_seed(0)
    initial = ndarrays_to_parameters([tensor.numpy() for tensor in new_model().state_dict().values()])
    strategy = FedAvg(initial_parameters=initial, evaluate_fn=evaluate, fraction_evaluate=0)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(context.run_config["rounds"]))


client = ClientApp(client_fn)
server = ServerApp(server_fn=server_fn)

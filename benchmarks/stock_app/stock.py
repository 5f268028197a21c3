"""An ordinary Flower app. It imports nothing but Flower and PyTorch, and finds its rows ready as tensors."""

import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

client = ClientApp()
server = ServerApp()


def model_with(arrays: ArrayRecord | None) -> nn.Module:
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    config, model = context.run_config, model_with(message.content["arrays"])
    x, y = torch.load(Path(config["folder"], f"device-{context.node_config['partition-id']}.pt"))
    for _ in range(config["steps"]):
        rows = torch.randperm(len(y))[: config["batch"]]
        model.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        with torch.no_grad():  # torch.optim would add a second of imports to each of Flower's short-lived processes
            for parameter in model.parameters():
                parameter -= config["lr"] * parameter.grad
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    (x, y), ends = torch.load(Path(config["folder"], "test.pt")), []

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        accuracy = (model_with(arrays)(x).argmax(1) == y).float().mean().item()
        ends.append(time.monotonic())
        return MetricRecord({"accuracy": accuracy})

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=config["devices"], min_available_nodes=config["devices"])
    strategy.start(grid, ArrayRecord(model_with(None).state_dict()), config["rounds"], evaluate_fn=evaluate)
    Path(config["folder"], "ends.txt").write_text(" ".join(map(str, ends)))  # of round 0, 1, ...

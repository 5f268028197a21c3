"""An ordinary client: it knows nothing of fedtier."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from task import datasets, new_model
from torch.utils.data import DataLoader, TensorDataset

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    share = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    rows = TensorDataset(*datasets()["private"][share])
    model = new_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=message.content["config"]["lr"], momentum=0.9)
    for x, y in DataLoader(rows, batch_size=32, shuffle=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(rows)})}
    return Message(RecordDict(content), reply_to=message)

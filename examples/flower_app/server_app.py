"""An ordinary ServerApp, with a fedtier strategy where FedAvg would stand."""

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from task import datasets, new_model

import fedtier

STRATEGIES = {"server": fedtier.ServerStrategy, "edge": fedtier.EdgeStrategy}
app = ServerApp()


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model, (x, y) = new_model(), datasets()["test"].tensors
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": (model(x).argmax(1) == y).float().mean().item()})


@app.main()
def main(grid: Grid, context: Context) -> None:
    model, config = new_model(), context.run_config
    strategy = STRATEGIES[config["strategy"]].alone(model, datasets()["public"])
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=config["rounds"],
        train_config=ConfigRecord({"lr": config["lr"]}),
        evaluate_fn=evaluate,
    )
    print(f"last round's verdicts: {dict(result.train_metrics_clientapp[config['rounds']])}")
    print(f"test accuracy: {result.evaluate_metrics_serverapp[config['rounds']]['accuracy']:.3f}")

"""An ordinary Flower app on the Simulation Engine: a core and a thread an actor, cached rows, only central evaluation.

python -m benchmarks.speed_flower WORK.pt
"""

import os
import sys

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed_loop import evaluate, train, work_in
from fedtier.simulation.flower.offline import offline_ray

client, server = ClientApp(), ServerApp()


@client.train()
def fit(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    work = work_in(message.content["config"]["work"])
    work["model"].load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = train(work, context.node_config["partition-id"])
    content = {"arrays": ArrayRecord(work["model"].state_dict()), "metrics": MetricRecord({"num-examples": rows})}
    return Message(RecordDict(content), reply_to=message)


class Strict(FedAvg):
    def aggregate_train(self, server_round: int, replies: list[Message]) -> tuple:
        """A device that fails would only make the round look quick."""
        replies = list(replies)
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        assert len(replies) == self.min_train_nodes and not errors, errors[:1]
        return super().aggregate_train(server_round, replies)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    work = work_in(sys.argv[1])

    def central(number: int, arrays: ArrayRecord) -> MetricRecord | None:
        work["model"].load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": evaluate(work, number)}) if number else None

    asked, devices = work["asked"], len(work["devices"])
    strategy = Strict(asked / devices, fraction_evaluate=0, min_train_nodes=asked, min_available_nodes=devices)
    arrays, config = ArrayRecord(work["model"].state_dict()), ConfigRecord({"work": sys.argv[1]})
    strategy.start(grid, arrays, work["rounds"], train_config=config, evaluate_fn=central)


if __name__ == "__main__":
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "log_to_driver": False},
    }
    with offline_ray():
        run_simulation(server, client, len(work_in(sys.argv[1])["devices"]), backend_config=backend)

"""Real models: seconds a round under `fedavg` and `default`, beside a plain PyTorch loop, in one process.

The loop keeps the rows, the weights and the mean on the processor, and writes nothing. All train the same number of
batches on IID devices, flat, and score the same test rows after every round. The first round, which includes starting
up, is left out, and the mean of the others is printed with the last accuracy. A median would hide the rounds in which
`default` trains its reference update. A GPU is used if there is one.
"""

import argparse
import copy
import logging
import math
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from benchmarks.real_models_zoo import MODELS, Work
from fedtier.common.runtime.hardware import processor


def loop(work: Work, arguments: argparse.Namespace) -> tuple[list[float], float]:
    device, ends = processor(), [time.perf_counter()]
    model, (x, y), (test_x, test_y) = (
        copy.deepcopy(work.model).to(device),
        *([t.to(device) for t in part] for part in (work.train, work.test)),
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    live = [parameter.data for parameter in trained] + [b for b in model.buffers() if b.is_floating_point()]
    shares = torch.randperm(len(y), device=device).tensor_split(arguments.devices)
    for _ in range(arguments.rounds):
        start, total = [tensor.clone() for tensor in live], [torch.zeros_like(tensor) for tensor in live]
        model.train()
        for number in torch.randperm(arguments.devices)[: arguments.asked].tolist():
            torch._foreach_copy_(live, start)
            optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[work.optimizer](trained, work.lr)
            order = shares[number][torch.randperm(len(shares[number]), device=device)]
            for rows in order.tensor_split(math.ceil(len(order) / arguments.batch)):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
            torch._foreach_add_(total, live, alpha=1 / arguments.asked)
        torch._foreach_copy_(live, total)
        with torch.inference_mode():
            outputs = torch.cat([model.eval()(part) for part in test_x.split(500)])
            accuracy = (outputs.argmax(1) == test_y).float().mean().item()
        ends.append(time.perf_counter())
    return ends, accuracy


def ours(work: Work, preset: str, arguments: argparse.Namespace) -> tuple[list[float], float]:
    """Under `default` the devices have the same rows, and there are public rows besides."""
    settings = {"preset": preset, "topology.edges": 0, "topology.devices": arguments.devices, "server.baseline": False}
    settings |= {"topology.fraction": arguments.asked / arguments.devices, "server.rounds": arguments.rounds}
    settings |= {"client.epochs": 1, "client.batch": arguments.batch, "client.lr": work.lr}
    settings |= {"client.optimizer": work.optimizer, "client.precision": arguments.precision}
    data, ends = [TensorDataset(*part) for part in (work.train, work.test, work.public)], [time.perf_counter()]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as out:
        result = fedtier.simulate(
            work.model,
            *data,
            settings=settings,
            out=out,
            progress=False,
            on_round=lambda _: ends.append(time.perf_counter()),
        )
    return ends, result.metrics["accuracy"]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runners", nargs="+", default=["loop", "fedavg", "default"], help="the loop, and presets")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="of fedtier alone")
    parser.add_argument("--folder", help="on whose disk the RUNs are written")
    for name, default in {
        "devices": 100,
        "asked": 20,
        "rows": 590,
        "batch": 32,
        "rounds": 6,
        "test": 10_000,
        "public": 1000,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    return parser


def main() -> None:
    arguments = parser().parse_args()
    logging.disable(logging.WARNING)
    where = torch.cuda.get_device_name() if processor().type == "cuda" else f"{torch.get_num_threads()} CPU cores"
    print(f"{where}, PyTorch {torch.__version__}. Seconds a round (accuracy, %)\n")
    print("| model |", " | ".join(arguments.runners), "|\n| --- |", " ---: |" * len(arguments.runners))
    for name in arguments.models:
        torch.manual_seed(0)
        work, cells = MODELS[name](arguments.devices * arguments.rows, arguments.test, arguments.public), []
        for runner in arguments.runners:
            ends, accuracy = loop(work, arguments) if runner == "loop" else ours(work, runner, arguments)
            cells.append(f"{(ends[-1] - ends[1]) / (len(ends) - 2):.3f} ({100 * accuracy:.1f})")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

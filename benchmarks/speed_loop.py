"""FedAvg as a bare PyTorch loop, with no messages, checks or checkpoints. The Flower app trains and scores by it too.

python -m benchmarks.speed_loop WORK.pt THREADS
"""

import functools
import math
import sys

import torch
from torch import Tensor, nn


@functools.cache
def work_in(file: str) -> dict:
    """Mapped, so a process reads only the rows that it uses, and processes share them."""
    return torch.load(file, mmap=True, weights_only=False)


def inputs(x: Tensor, work: dict) -> Tensor:
    return x / work["white"] if work["white"] else x


def train(work: dict, device: int) -> int:
    """Steps the model in place, and returns the number of rows. `torch.optim` would add a second of imports."""
    model, (x, y) = work["model"].train(), work["devices"][device]
    parameters, steps = list(model.parameters()), math.ceil(len(y) / work["batch"])
    for _ in range(work["epochs"]):
        order = torch.randperm(len(y))
        for xs, ys in zip(inputs(x[order], work).tensor_split(steps), y[order].tensor_split(steps), strict=True):
            gradients = torch.autograd.grad(nn.functional.cross_entropy(model(xs), ys), parameters)
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-work["lr"])
    return len(y)


@torch.inference_mode()
def evaluate(work: dict, number: int) -> float:
    model, (x, y) = work["model"].eval(), work["test"]
    outputs = torch.cat([model(inputs(part, work)) for part in x.split(500)])
    accuracy, loss = (outputs.argmax(1) == y).float().mean().item(), nn.functional.cross_entropy(outputs, y).item()
    print(f"round {number}: accuracy {accuracy:.1%}, loss {loss:.3f}", file=sys.stderr, flush=True)
    return accuracy


def main(file: str, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    work = work_in(file)
    live = [parameter.data for parameter in work["model"].parameters()]
    for number in range(1, work["rounds"] + 1):
        start, total = [tensor.clone() for tensor in live], [torch.zeros_like(tensor) for tensor in live]
        asked = torch.randperm(len(work["devices"]))[: work["asked"]].tolist()
        rows = sum(len(work["devices"][device][1]) for device in asked)
        for device in asked:
            torch._foreach_copy_(live, start)
            torch._foreach_add_(total, live, alpha=train(work, device) / rows)
        torch._foreach_copy_(live, total)
        evaluate(work, number)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

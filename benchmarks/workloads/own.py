"""Code of one's own, for `benchmarks.interfaces`. As a script it writes a built-in source to images.npz."""

import math
import random
import sys

import numpy as np
import torch
from torch import Tensor, nn

import fedtier


def network(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 200), nn.GELU(), nn.Linear(200, 10))


class Smoothed(fedtier.Task):
    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none", label_smoothing=0.1)


class Shifted(torch.utils.data.Dataset):
    """Images that are moved sideways at random whenever they are read."""

    def __init__(self, path: str) -> None:
        with np.load(path) as arrays:
            self.x, self.y = torch.from_numpy(arrays["x"]), arrays["label"].tolist()

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, number: int) -> tuple[Tensor, int]:
        return self.x[number].roll(random.randint(-1, 1), -1) / 255, self.y[number]


if __name__ == "__main__":
    from fedtier.data.builtin import SOURCES

    source = SOURCES[sys.argv[1]]()
    np.savez("images.npz", x=source.train.x * np.uint8(255 // source.spec.pixel_max), label=source.train.y)

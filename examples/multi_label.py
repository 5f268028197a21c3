"""Multi-label classification: which digits are among the four in a picture? Each device sees its own mix of them."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torch.utils.data import TensorDataset

import fedtier

SETTINGS = {
    "topology.edges": 2,
    "server.rounds": 20,
    "client.optimizer": "adamw",
    "client.lr": 0.01,
    "client.schedule": "cosine",
    "client.steps": 10,
}


def pictures(x, y, rows, rng, mix=None):
    """Rows of four digits side by side, with a 0 or 1 for each class. `mix` is how likely each class is."""
    drawn = rng.choice(len(y), (rows, 4), p=None if mix is None else mix[y] / mix[y].sum())
    images = torch.tensor(x[drawn] / 16, dtype=torch.float32).transpose(1, 2).reshape(rows, 1, 8, 32)
    return TensorDataset(images, one_hot(torch.tensor(y[drawn]), 10).amax(1).float())


def datasets(rows):
    """The devices' rows, and the validation, test and public rows. No handwritten digit is in two of them."""
    digits, rng = load_digits(), np.random.default_rng(0)
    validation, test, public, private = np.split(rng.permutation(len(digits.target)), [200, 550, 700])
    devices = [
        pictures(digits.images[part], digits.target[part], rows, rng, mix=rng.dirichlet(np.ones(10)))
        for part in np.array_split(private, 6)
    ]
    sizes = [(validation, 2 * rows), (test, 2 * rows), (public, rows // 2)]
    return devices, *(pictures(digits.images[part], digits.target[part], size, rng) for part, size in sizes)


def new_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 64, 8, stride=8),
        nn.ReLU(),
        nn.Conv2d(64, 10, 1),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
    )


class MultiLabel(fedtier.Task):
    def loss(self, model, batch):
        images, labels = batch
        return binary_cross_entropy_with_logits(model(images), labels, reduction="none").mean(1)

    def metrics(self, model, batch):
        images, labels = batch
        found = (model(images) > 0).float()
        return {"f1": 2 * (found * labels).sum(1) / (found + labels).sum(1)}


def main(rows=600, settings=SETTINGS, only=("pooled", "fedavgm", "default")):
    torch.manual_seed(0)
    devices, _, test, public = datasets(rows)
    entries = fedtier.compare(
        new_model(), devices, test, public, task=MultiLabel(), settings=settings, seeds=1, only=only
    )
    return {entry["name"]: entry["metrics"] for entry in entries}


if __name__ == "__main__":
    for name, metrics in main().items():
        print(f"{name:8} F1 {metrics['f1']:.3f}")

"""Segmentation under a Dice loss, from a lazy dataset that augments every image as it is read."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import interpolate, max_pool2d
from torch.utils.data import Dataset

import fedtier

SIDE = 24  # pixels
SETTINGS = {
    "topology.edges": 2,
    "server.rounds": 40,
    "edge.rounds": 1,
    "client.optimizer": "adamw",
    "client.lr": 0.02,
    "client.schedule": "cosine",
    "client.batch": 8,
    "client.steps": 25,
}


class Scans(Dataset):
    """Made-up scans with a disc to find and a square to ignore. Scanners differ in their noise."""

    def __init__(self, rows, seed, noise=(0.2, 0.6), augment=False):
        self.rows, self.seed, self.noise, self.augment = rows, seed, noise, augment

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        rng = np.random.default_rng([self.seed, index])
        to_disc, to_square = np.indices((SIDE, SIDE)) - rng.uniform(4, SIDE - 4, (2, 2, 1, 1))
        disc, square = np.hypot(*to_disc) < rng.uniform(3, 6), np.abs(to_square).max(0) < rng.uniform(1.5, 3)
        pixels = (disc | square) + rng.normal(0, rng.uniform(*self.noise), disc.shape)
        pair = torch.tensor(np.stack([pixels, disc]), dtype=torch.float32)
        if self.augment:  # PyTorch's own generator, which fedtier seeds for each device and round
            pair = pair.rot90(int(torch.randint(4, ())), (1, 2))
            pair = pair.flip(2) if torch.rand(()) < 0.5 else pair
        return {"image": pair[:1], "mask": pair[1:]}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = block(1, 8)
        self.bottom = nn.Sequential(block(8, 16), block(16, 16), block(16, 8))
        self.up = nn.Sequential(block(16, 8), nn.Conv2d(8, 1, 1))

    def forward(self, image):
        fine = self.down(image)
        coarse = interpolate(self.bottom(max_pool2d(fine, 2)), scale_factor=2)
        return self.up(torch.cat([fine, coarse], 1))


def dice(found, mask):
    """Of each image."""
    return (2 * (found * mask).sum((1, 2, 3)) + 1) / ((found + mask).sum((1, 2, 3)) + 1)


class Dice(fedtier.Task):
    def loss(self, model, batch):
        return 1 - dice(model(batch["image"]).sigmoid(), batch["mask"])

    def metrics(self, model, batch):
        return {"dice": dice((model(batch["image"]) > 0).float(), batch["mask"])}


def main(rows=100, settings=SETTINGS, only=("pooled", "fedavgm", "default")):
    torch.manual_seed(0)
    devices = [Scans(rows, seed, (noise, noise), augment=True) for seed, noise in enumerate(np.linspace(0.2, 0.6, 6))]
    test, public = Scans(4 * rows, seed=100), Scans(rows, seed=101)
    entries = fedtier.compare(UNet(), devices, test, public, task=Dice(), settings=settings, seeds=1, only=only)
    return {entry["name"]: entry["metrics"] for entry in entries}


if __name__ == "__main__":
    for name, metrics in main().items():
        print(f"{name:8} Dice {metrics['dice']:.3f}")

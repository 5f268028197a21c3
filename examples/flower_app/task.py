"""The model and the data: scikit-learn's digits."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def new_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@functools.cache
def datasets() -> dict[str, TensorDataset]:
    """Three parts that share no row."""
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    parts = {"test": order[:300], "public": order[300:500], "private": order[500:]}
    return {name: TensorDataset(x[rows], y[rows]) for name, rows in parts.items()}

"""Weights as a NumPyClient has them: the values of the `state_dict`, in order."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedtier.common.compression.update import Weights
from fedtier.common.errors import MalformedError
from fedtier.common.model.model import Model


def arrays_of(weights: Weights, model: Model) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in model.state_dict(weights).values()]


def tensors_of(arrays: Sequence[np.ndarray], model: Model) -> dict[str, Tensor]:
    """By name, and in the model's types: an average turns counters into fractions."""
    expected = model.module.state_dict()
    if len(arrays) != len(expected):
        raise MalformedError(f"{len(arrays)} arrays, where the model's state_dict has {len(expected)}")
    tensors = {}
    for (name, like), array in zip(expected.items(), arrays, strict=True):
        tensor = torch.tensor(np.asarray(array))
        if tensor.shape != like.shape and (like.dim() or tensor.numel() != 1):
            raise MalformedError(f"the array for {name!r} has shape {tuple(tensor.shape)}, not {tuple(like.shape)}")
        whole = tensor.is_floating_point() and not like.is_floating_point()
        tensors[name] = (tensor.round() if whole else tensor).to(like.dtype).reshape(like.shape)
    return tensors

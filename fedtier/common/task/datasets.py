"""Users' torch modules and datasets, as the models and examples that the rest works on."""

import copy
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedtier.common.compression.update import finite
from fedtier.common.errors import InputError
from fedtier.common.task.examples import Examples, TaskSpec


def examples_of(dataset: Dataset[Any], place: str) -> Examples | None:
    """Read a dataset of (input, label) pairs into memory, once. None if it is empty."""
    try:
        if type(dataset) is TensorDataset:
            batches = [dataset.tensors] if len(dataset) else []
        else:
            batches = list(DataLoader(dataset, batch_size=1024, generator=torch.Generator()))
        if not batches:
            return None
        x, y = (torch.cat(parts).detach().cpu() for parts in zip(*batches, strict=True))
        y = y.reshape(len(x))
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"{place}: {error}. Give a dataset of (input, label) pairs of one shape.") from error
    x, y = (t.float() if t.is_floating_point() else t.long() for t in (x, y))
    if not finite(x, y):
        raise InputError(f"{place}: an input or a label is NaN or infinite. Fill or drop those rows.")
    return Examples(x.contiguous(), y.contiguous())


def spec_of(module: nn.Module, parts: dict[str, Examples]) -> TaskSpec:
    """Whole-number labels mean classification, with a class per output of the module; others mean regression."""
    (first, rows), *_ = parts.items()
    kinds = {place: (tuple(part.x.shape[1:]), part.x.dtype, part.y.dtype) for place, part in parts.items()}
    if odd := [place for place, kind in kinds.items() if kind != kinds[first]]:
        raise InputError(
            f"{odd[0]} has (shape, input type, label type) {kinds[odd[0]]}, but {first} has {kinds[first]}."
        )
    classes = 0
    if not rows.y.is_floating_point():
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                classes = copy.deepcopy(module).cpu().float().eval()(rows.x[[0, 0]]).shape[1]
        except Exception as error:
            raise InputError(f"the model gives no (rows, classes) tensor for the rows of {first}: {error!r}") from error
        if classes < 2:
            raise InputError(
                "the model has one output. Give it one per class, or give labels as floats for regression."
            )
        if odd := [place for place, part in parts.items() if part.y.min() < 0 or part.y.max() >= classes]:
            raise InputError(f"{odd[0]} has a label outside 0 to {classes - 1}. The model needs an output per class.")
    return TaskSpec(kinds[first][0], tuple(map(str, range(classes))), integers=not rows.x.is_floating_point())

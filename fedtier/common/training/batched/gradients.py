"""The gradients of many jobs' losses in one pass. Every tensor here has a first dimension of one row per job."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import vmap

from fedtier.common.model.layout import named
from fedtier.common.model.model import Model
from fedtier.common.training.batched.manual_backprop import Gradient, backward


@dataclass(frozen=True, slots=True)
class Batch:
    inputs: Tensor  # (jobs, rows, *shape of one input)
    y: Tensor  # (jobs, rows)
    shares: Tensor  # (jobs, rows): of each row in its job's loss
    offsets: Tensor | None  # (jobs, outputs, 1): added to the outputs


def gradients(
    model: Model,
    weights: Sequence[Tensor],
    buffers: dict[str, Tensor],
    batch: Batch,
    drawing: AbstractContextManager[object],
) -> list[Gradient]:
    """The model is called inside `drawing`. Only a lone job can have `buffers`, which are brought up to date."""
    if model.manual_backprop:
        passes = model.manual_backprop.forward(weights, batch.inputs.movedim(1, -1))
        return backward(passes, _error(model, passes[-1].outputs, batch))
    alone = len(batch.y) == 1
    leaves = [(w[0] if alone else w).detach().requires_grad_() for w in weights]
    tensors = named(model.layout.parameters, leaves) | buffers
    with torch.enable_grad(), drawing:
        if alone:
            outputs = model.forward(tensors, batch.inputs[0], training=True)
            buffers.update({name: tensors[name].detach() for name in buffers})
        else:
            outputs = vmap(model.forward)(tensors, batch.inputs, training=True)
    error = _error(model, outputs.detach().reshape(*batch.y.shape, -1).mT, batch).mT
    with torch.enable_grad():  # handing `error` to autograd itself would import SymPy, which takes half a second
        found = torch.autograd.grad(outputs.flatten() @ error.flatten(), leaves, materialize_grads=True)
    return [Gradient(gradient.to_dense()[None] if alone else gradient) for gradient in found]


def _error(model: Model, outputs: Tensor, batch: Batch) -> Tensor:
    """The derivative of each job's loss by its outputs, which are (jobs, outputs, rows)."""
    shifted = outputs if batch.offsets is None else outputs + batch.offsets
    return model.loss_gradient(shifted, batch.y).mul_(batch.shares.unsqueeze(1))

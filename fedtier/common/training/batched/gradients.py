"""The gradients of many jobs' losses in one pass. Every tensor here has a first dimension of one row per job."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import vmap

from fedtier.common.model.layout import named
from fedtier.common.model.model import Model
from fedtier.common.task.supervised import Supervised
from fedtier.common.training.batched.manual_backprop import Gradient, backward


@dataclass(frozen=True, slots=True)
class Batch:
    inputs: Tensor  # (jobs, rows, *shape of one input)
    y: Tensor  # (jobs, rows)
    shares: Tensor  # (jobs, rows): of each row in its job's loss
    offsets: Tensor | None  # (jobs, outputs, 1): added to the outputs


def gradients(model: Model, task: Supervised, weights: Sequence[Tensor], batch: Batch) -> tuple[Tensor, list[Gradient]]:
    """The outputs that the loss is of, as (jobs, outputs, rows), and the gradient of each of `weights`."""
    if model.manual_backprop:
        passes = model.manual_backprop.forward(weights, batch.inputs.movedim(1, -1))
        shifted, error = _error(task, passes[-1].outputs, batch)
        return shifted, backward(passes, error)
    leaves = [w.detach().requires_grad_() for w in weights]
    with torch.enable_grad():
        outputs = vmap(model.forward)(named(model.layout.parameters, leaves), batch.inputs, training=True)
        shifted, error = _error(task, outputs.detach().mT, batch)
        # Handing `error` to autograd itself would import SymPy, which takes half a second.
        found = torch.autograd.grad(outputs.flatten() @ error.mT.flatten(), leaves, materialize_grads=True)
    return shifted, [Gradient(gradient) for gradient in found]


def _error(task: Supervised, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The outputs with their offsets, and the derivative of each job's loss by them."""
    shifted = outputs if batch.offsets is None else outputs + batch.offsets
    return shifted, task.loss_gradient(shifted, batch.y).mul_(batch.shares.unsqueeze(1))

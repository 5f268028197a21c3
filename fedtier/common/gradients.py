"""The gradients of many jobs' losses in one pass. Every tensor here has a first dimension of one row per job."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import vmap

from fedtier.common.layout import named
from fedtier.common.model import Model


@dataclass(frozen=True, slots=True)
class Gradient:
    """`left`, or the product `left @ right`, which can be added to a weight without ever being stored."""

    left: Tensor
    right: Tensor | None = None

    def add_to(self, target: Tensor, alpha: float = 1.0) -> Tensor:
        if self.right is None:
            return target.add_(self.left, alpha=alpha)
        return target.baddbmm_(self.left, self.right, alpha=alpha)

    def arranged(self, tensor: Tensor) -> Tensor:
        """A copy in this gradient's memory order: mapped products come transposed, which makes sums much slower."""
        return torch.empty_like(self.left).copy_(tensor) if self.right is None else tensor.contiguous()


@dataclass(frozen=True, slots=True)
class Targets:
    y: Tensor  # (jobs, batch)
    shares: Tensor  # (jobs, batch): of each row in its job's loss
    offsets: Tensor  # (jobs, 1, outputs): added to the outputs


def gradients(
    model: Model, weights: Sequence[Tensor], buffers: dict[str, Tensor], inputs: Tensor, targets: Targets
) -> list[Gradient]:
    if model.perceptron:
        return _by_hand(model, weights, inputs.flatten(2), targets)
    with torch.enable_grad():
        return _by_autograd(model, weights, buffers, inputs, targets)


def _by_autograd(
    model: Model, weights: Sequence[Tensor], buffers: dict[str, Tensor], inputs: Tensor, targets: Targets
) -> list[Gradient]:
    alone = len(inputs) == 1
    leaves = [(w[0] if alone else w).detach().requires_grad_() for w in weights]
    tensors = named(model.layout.parameters, leaves) | buffers
    if alone:
        outputs = model.forward(tensors, inputs[0], training=True)
        buffers.update({name: tensors[name].detach() for name in buffers})
    else:
        outputs = vmap(model.forward)(tensors, inputs, training=True)
    losses = model.losses((outputs + targets.offsets).flatten(0, 1), targets.y.flatten())
    found = torch.autograd.grad(losses @ targets.shares.flatten(), leaves, materialize_grads=True)
    return [Gradient(gradient.to_dense()[None] if alone else gradient) for gradient in found]


def _by_hand(model: Model, weights: Sequence[Tensor], inputs: Tensor, targets: Targets) -> list[Gradient]:
    """Back-propagation through a perceptron: a dozen products, where autograd and vmap would cost more than they."""
    layers = list(zip(weights[0::2], weights[1::2], strict=True))
    seen = [inputs]
    for weight, bias in layers:
        outputs = torch.bmm(seen[-1], weight.mT).add_(bias[:, None])
        seen.append(outputs.relu_() if len(seen) < len(layers) else outputs)
    error = model.slopes(seen.pop().add_(targets.offsets), targets.y).mul_(targets.shares[..., None])
    found: list[Gradient] = []
    for (weight, _), before in zip(reversed(layers), reversed(seen), strict=True):
        found[:0] = [Gradient(error.mT, before), Gradient(error.sum(1))]
        if before is not inputs:
            error = torch.ops.aten.threshold_backward(torch.bmm(error, weight), before, 0)
    return found

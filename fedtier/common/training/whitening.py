"""Whitening each layer's gradient by the second moment of its inputs on public rows (FOOF; Benzing 2022).

A layer's inputs are strongly correlated, so SGD moves fast along a few directions and crawls along the others. Let `A`
be the mean of `a·aᵀ` over the inputs `a`: a convolution's patches, with a 1 for a bias. The gradient is multiplied
by `(A + d·I)⁻¹`. Only the largest directions of `A` are kept, and the result is scaled so that a step changes the
layer's outputs as much on average as a plain one. Inputs that are white already are thus left as they are.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtier.common.compression.update import Weights
from fedtier.common.model.metrics import read_for_scoring, scoring_batches
from fedtier.common.model.model import Model
from fedtier.common.runtime.seeds import Stream, generator
from fedtier.common.task.examples import Rows, in_batches
from fedtier.common.training.batched.manual_backprop import Gradient

RANK = 48  # directions kept for each layer
SAMPLES = 512  # of a layer's inputs, at most, where each row gives many
IMAGES, MOST_VALUES = 32, 1 << 24  # that are cut into patches at once


@dataclass(frozen=True)
class Layer:
    """One layer's matrix, `gain·(I + directions·shrinkᵀ)`. The tensors have the jobs as their first dimension."""

    weight: int  # its place among the trained parameters
    bias: int | None
    directions: Tensor  # (jobs, inputs + 1, rank); the last input is the bias's
    shrink: Tensor
    gain: Tensor  # (jobs, 1, 1)

    def applied(self, weight: Gradient, bias: Gradient | None) -> tuple[Gradient, Gradient | None]:
        """To the gradients of the first few jobs. Of a product, only the factor with the inputs is worked on."""
        jobs, product = len(weight.left), weight.right is not None
        directions, shrink, gain = self.directions[:jobs], self.shrink[:jobs].mT, self.gain[:jobs]
        lines = weight.left.flatten(2) if weight.right is None else weight.right
        ones = lines.new_ones(()) if product or bias is None else bias.left.unsqueeze(2)
        along = torch.baddbmm(ones * directions[:, -1:], lines, directions[:, :-1])
        ones = ones + along @ shrink[..., -1:]
        if product:
            left = weight.left * gain
            lines = torch.baddbmm(lines.mT, shrink[..., :-1].mT, along.mT).mT
            return Gradient(left, lines), bias and Gradient((left @ ones)[..., 0])
        lines = torch.baddbmm(lines, along, shrink[..., :-1]).mul_(gain)
        return Gradient(lines.view(weight.left.shape)), bias and Gradient((ones * gain)[..., 0])


Whitening = tuple[Layer, ...]


def stacked(each: Sequence[Whitening]) -> Whitening:
    """For jobs that step together."""
    return tuple(
        Layer(
            same[0].weight,
            same[0].bias,
            *(torch.cat(parts) for parts in zip(*((x.directions, x.shrink, x.gain) for x in same), strict=True)),
        )
        for same in zip(*each, strict=True)
    )


def whiten(whitening: Whitening, gradients: list[Gradient]) -> None:
    """`gradients` has one for each trained parameter, and is changed."""
    for layer in whitening:
        gradients[layer.weight], bias = layer.applied(
            gradients[layer.weight], None if layer.bias is None else gradients[layer.bias]
        )
        if bias and layer.bias is not None:
            gradients[layer.bias] = bias


def whiten_in_place(whitening: Whitening, parameters: Sequence[nn.Parameter]) -> None:
    """The gradients that one job's trained parameters hold."""
    for layer in whitening:
        weight, bias = parameters[layer.weight].grad, None if layer.bias is None else parameters[layer.bias].grad
        if weight is not None:
            found = layer.applied(
                Gradient(weight[None].float()), None if bias is None else Gradient(bias[None].float())
            )
            for gradient, whitened in zip((weight, bias), found, strict=True):
                if gradient is not None and whitened:
                    gradient.copy_(whitened.left[0])


@torch.no_grad()
def whitening_for(model: Model, weights: Weights, rows: Rows) -> Whitening:
    """For every linear or convolutional layer that is trained and that these rows pass through."""
    batches = in_batches(rows, len(rows)) if model.supervised else scoring_batches(model, rows)
    seen: dict[nn.Module, list[Tensor]] = {}

    def note(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments and arguments[0].layout == torch.strided and not arguments[0].is_nested and arguments[0].numel():
            seen.setdefault(layer, []).append(_inputs(layer, arguments[0], SAMPLES // len(batches) + 1).clone())

    with model.replica(weights, training=False) as replica:
        places = {id(parameter): place for place, parameter in enumerate(replica.parameters)}
        layers = {id(m.weight): m for m in replica.module.modules() if _suits(m) and id(m.weight) in places}
        hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
        try:
            for numbers in batches:
                batch = read_for_scoring(model, rows, numbers)
                with Stream(0) if model.traits.random_when_scoring else torch.no_grad():
                    model.row_losses(replica.module, batch, len(numbers))
        finally:
            for hook in hooks:
                hook.remove()
    found = [(places[id(m.weight)], places.get(id(m.bias)), torch.cat(inputs)) for m, inputs in seen.items()]
    # Cross-entropy flattens out. A squared error does not, and full steps would leave it noisy.
    share = 1.0 if model.supervised and model.spec.classes else 0.5
    return tuple(_layer(*one, share) for one in found)


def _suits(layer: nn.Module) -> bool:
    """Not a subclass with a forward pass of its own, which may do anything with its inputs."""
    usual = type(layer).forward in (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward)
    return usual and getattr(layer, "groups", 1) == 1


def _inputs(layer: nn.Module, x: Tensor, most: int) -> Tensor:
    """(samples, inputs): what the lines of the layer's weight are multiplied by."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        kernel = layer.kernel_size
        x = x.reshape(-1, *x.shape[-1 - len(kernel) :])
        images = min(IMAGES, max(1, MOST_VALUES // (x[0].numel() * math.prod(kernel))))
        same = tuple(size // 2 * gap for size, gap in zip(kernel, layer.dilation, strict=True))
        padding = same if isinstance(layer.padding, str) else layer.padding
        x, shape = x[:: max(1, len(x) // images)], [kernel, layer.dilation, padding, layer.stride]
        if len(kernel) == 1:  # as an image of one line
            x, shape = x.unsqueeze(2), [(height, *sizes) for height, sizes in zip((1, 1, 0, 1), shape, strict=True)]
        x = functional.unfold(x, *shape).mT
    x = x.reshape(-1, x.shape[-1])
    return (x if len(x) <= most else x[_some(len(x), most).to(x.device)]).float()


@functools.lru_cache(maxsize=64)
def _some(count: int, most: int) -> Tensor:
    return torch.from_numpy(generator("whitening").choice(count, most, replace=False))


def _layer(weight: int, bias: int | None, inputs: Tensor, share: float) -> Layer:
    a = functional.pad(inputs.nan_to_num(0, 0, 0), (0, 1), value=float(bias is not None)) / math.sqrt(len(inputs))
    width, total = a.shape[1], a.square().sum()
    rank = min(RANK, *a.shape)
    if not 1e-20 < total < math.inf:  # such as behind a layer that starts from zero
        nothing = a.new_zeros(1, width, min(RANK, width))
        return Layer(weight, bias, nothing, nothing, a.new_ones(1, 1, 1))
    a = a / total.sqrt()  # only ratios matter, and the products below could overflow
    # One round of subspace iteration, from some of the inputs themselves, finds the largest directions well enough.
    basis = torch.linalg.qr(a.T @ (a @ a[:: len(a) // rank][:rank].T)).Q
    projected = a @ basis
    values, rotation = torch.linalg.eigh((projected.T @ projected).double())
    values, rotation = values.float().clamp(min=0), rotation.float()
    rest = (1 - values.sum()).clamp(min=0) / max(1, width - rank)  # the mean eigenvalue of the other directions
    damping = 1 / width  # the mean eigenvalue
    kept = (rest + damping) / (values + damping)
    gain = share / (values @ kept + rest * (width - rank))
    directions, lacking = (basis @ rotation)[None], (0, min(RANK, width) - rank)  # so that all jobs have one shape
    padded = (functional.pad(part, lacking) for part in (directions, directions * (kept - 1)))
    return Layer(weight, bias, next(padded), next(padded), gain.view(1, 1, 1))

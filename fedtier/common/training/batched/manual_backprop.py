"""Plain networks, forwards and backwards by hand: narrow convolutions with pooling, then fully connected layers.

They take a few dozen products for any number of jobs, where autograd and vmap would cost more than the arithmetic.
Every tensor has the jobs as its first dimension. Activations have the rows as their last, which keeps all loops long.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtier.common.model.layout import Layout
from fedtier.common.model.window_net import Changes, WindowNet

MOST_CHANNELS = 16  # PyTorch's own convolutions are faster for more


@dataclass(frozen=True, slots=True)
class Gradient:
    """`left`, or the product `left @ right`, which can be added to a weight without ever being stored."""

    left: Tensor
    right: Tensor | None = None

    def add_to(self, target: Tensor, alpha: float = 1.0, kept: float = 1.0) -> None:
        """target ← kept·target + alpha·gradient"""
        if self.right is None:
            (target if kept == 1 else target.mul_(kept)).add_(self.left, alpha=alpha)
        else:
            target.baddbmm_(self.left, self.right, beta=kept, alpha=alpha)

    def dot(self, other: "Gradient") -> Tensor:
        """For each job. Both are products, or neither is."""
        if self.right is None or other.right is None:
            return (self.left * other.left).flatten(1).sum(1)
        return ((self.left.mT @ other.left) * (self.right @ other.right.mT)).sum((1, 2))

    def times(self, factors: Tensor) -> "Gradient":
        """With a factor for each job."""
        return Gradient(self.left * factors.view(-1, *[1] * (self.left.dim() - 1)), self.right)

    def arranged(self, tensor: Tensor) -> Tensor:
        """A copy in this gradient's memory order: mapped products come transposed, which makes sums much slower."""
        return (torch.empty_like(self.left) if self.right is None else tensor.new_empty(tensor.shape)).copy_(tensor)


class _Dense:
    """One pass through a fully connected layer."""

    def __init__(self, weight: Tensor, bias: Tensor, before: Tensor) -> None:
        self._weight, self._shape = weight, before.shape
        self._before = before.flatten(1, -2)
        self.outputs = torch.bmm(weight, self._before).add_(bias.unsqueeze(2))

    def gradients(self, error: Tensor) -> list[Gradient]:
        self._error = error
        return [Gradient(error, self._before.mT), Gradient(error.sum(2))]

    def passed_back(self) -> Tensor:
        return torch.bmm(self._weight.mT, self._error).view(self._shape)


class _Pooled:
    """One pass through a convolution and 2×2 pooling.

    The four places that are pooled count as four times the channels, of a kernel that is one wider and has a stride of
    two. That takes a third of the copying, and makes a product wide enough to run at full speed.
    """

    def __init__(self, weight: Tensor, bias: Tensor, before: Tensor, padding: int) -> None:
        jobs, channels, _, side, _ = weight.shape
        self._padding, self._side = padding, side + 1
        self._before = functional.pad(before, (0, 0, *[padding] * 4)) if padding else before.contiguous()
        self._wide = weight.new_zeros(jobs, 4 * channels, weight.shape[2], side + 1, side + 1)
        self._places(self._wide).copy_(weight[:, None, None])
        patches = self._patches(self._before)
        self._columns = patches.reshape(jobs, patches.shape[1:4].numel(), -1)
        self._sums = torch.bmm(self._wide.flatten(2), self._columns).view(jobs, 4, channels, *patches.shape[4:])
        self._highest = self._sums.amax(1, keepdim=True)
        self.outputs = self._highest[:, 0] + bias[..., None, None, None]

    def _places(self, wide: Tensor) -> Tensor:
        """A view of (jobs, 2, 2, *shape of the kernel): where the kernel lies in the wide one, for each place."""
        jobs, four, before, side, _ = wide.shape
        job, channel, plane, line, _ = wide.stride()
        group = four // 4 * channel
        return wide.as_strided(
            (jobs, 2, 2, four // 4, before, side - 1, side - 1),
            (job, 2 * group + line, group + 1, channel, plane, line, 1),
        )

    def _patches(self, images: Tensor) -> Tensor:
        """A view of (jobs, channels, side, side, height, width, rows)."""
        return images.unfold(2, self._side, 2).unfold(3, self._side, 2).permute(0, 1, 5, 6, 2, 3, 4)

    def gradients(self, error: Tensor) -> list[Gradient]:
        won = torch.eq(self._sums, self._highest, out=self._sums)
        self._error = won.mul_((error / won.sum(1))[:, None]).view(*self._wide.shape[:2], -1)  # ties share
        wide = torch.bmm(self._error, self._columns.mT).view_as(self._wide)
        return [Gradient(self._places(wide).sum((1, 2))), Gradient(error.sum((2, 3, 4)))]

    def passed_back(self) -> Tensor:
        error = torch.zeros_like(self._before)
        patches = self._patches(error)
        spread = torch.bmm(self._wide.flatten(2).mT, self._error).view(patches.shape)
        for i in range(0, self._side, 2):  # patches overlap, but not within two lines and columns of each
            for j in range(0, self._side, 2):
                patches[:, :, i : i + 2, j : j + 2].add_(spread[:, :, i : i + 2, j : j + 2])
        return functional.pad(error, (0, 0, *[-self._padding] * 4)) if self._padding else error


class _Beside:
    """The last layer of a `WindowNet`'s MLP, with its linear path."""

    def __init__(self, last: _Dense, linear: _Dense, start: Tensor) -> None:
        self._both, self.passed_back = (last, linear), last.passed_back
        self.outputs: Tensor = last.outputs.add_(linear.outputs).add_(start)

    def gradients(self, error: Tensor) -> list[Gradient]:
        return [gradient for layer in self._both for gradient in layer.gradients(error)]


Passes = list[_Dense | _Pooled | _Beside]


@dataclass(frozen=True)
class ManualBackprop:
    paddings: tuple[int, ...]  # of the convolutions
    changes: Changes | None = None  # of a `WindowNet`

    @classmethod
    def of(cls, module: nn.Module, shape: Sequence[int], layout: Layout) -> Self | None:
        """None unless the module is of the kind that is built in, with every parameter trained, none tied."""
        if type(module) is WindowNet:
            return cls((), module.changes) if len(layout.parameters) == len(module.state_dict()) else None
        layers, paddings = list(module) if type(module) is nn.Sequential else [], []
        while len(shape) == 3 and (padding := _padding_of_block(layers[:3])) is not None:
            layers = layers[3:]
            paddings.append(padding)
        if layers and type(layers[0]) is nn.Flatten and (layers[0].start_dim, layers[0].end_dim) == (1, -1):
            layers = layers[1:]
        elif len(shape) != 1:
            return None
        hooked = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules())
        alternating = [type(layer) for layer in layers] == [nn.Linear, nn.ReLU] * (len(layers) // 2) + [nn.Linear]
        whole = len(layout.parameters) == 2 * len(paddings) + len(layers) + 1 == len(module.state_dict())
        return cls(tuple(paddings)) if alternating and whole and not hooked else None

    def forward(self, weights: Sequence[Tensor], inputs: Tensor) -> Passes:
        """`inputs` is (jobs, *shape of one input, rows). The last pass has the outputs: (jobs, outputs, rows)."""
        if self.changes is not None:
            windows = inputs.movedim(-1, 1)
            inputs = self.changes(windows).mT
            *hidden, last = ManualBackprop(()).forward(weights[:-2], inputs)
            assert isinstance(last, _Dense)
            return [*hidden, _Beside(last, _Dense(weights[-2], weights[-1], inputs), self.changes.start(windows).mT)]
        passes: Passes = []
        for number, (weight, bias) in enumerate(zip(weights[0::2], weights[1::2], strict=True)):
            before = passes[-1].outputs.relu_() if passes else inputs
            pooled = number < len(self.paddings)
            passes.append(
                _Pooled(weight, bias, before, self.paddings[number]) if pooled else _Dense(weight, bias, before)
            )
        return passes


def backward(passes: Passes, error: Tensor) -> list[Gradient]:
    """`error` is the derivative of the loss by the outputs. The passes are used up."""
    found: list[Gradient] = []
    while passes:
        last = passes.pop()
        found[:0] = last.gradients(error)
        if passes:
            error = torch.ops.aten.threshold_backward.default(last.passed_back(), passes[-1].outputs, 0)
    return found


def _padding_of_block(layers: Sequence[nn.Module]) -> int | None:
    """If these are a narrow, square convolution with ReLU and 2×2 pooling."""
    if [type(layer) for layer in layers] != [nn.Conv2d, nn.ReLU, nn.MaxPool2d]:
        return None
    convolution, _, pool = layers
    assert isinstance(convolution, nn.Conv2d) and isinstance(pool, nn.MaxPool2d)
    padding, (height, width) = convolution.padding[0], convolution.kernel_size
    usual = (convolution.stride, convolution.dilation, convolution.groups, convolution.padding_mode)
    halving = (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (2, 2, 0, 1, False)
    if not halving or usual != ((1, 1), (1, 1), 1, "zeros") or height != width or not isinstance(padding, int):
        return None
    narrow = max(convolution.in_channels, convolution.out_channels) <= MOST_CHANNELS
    return padding if narrow and convolution.padding == (padding, padding) else None

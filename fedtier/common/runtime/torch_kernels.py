"""PyTorch's versions of the `Kernels`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fedtier.common.runtime import onednn
from fedtier.common.runtime.kernels import Kernels


def _by_onednn(left: Tensor, right: Tensor) -> bool:
    return onednn.suits(left, left.shape[1], *right.shape[1:]) and left.stride(2) == 1


class TorchKernels(Kernels):
    def product(self, left: Tensor, right: Tensor) -> Tensor:
        if not _by_onednn(left, right):
            return torch.bmm(left, right)
        found = list(map(onednn.product, left.unbind(), right.unbind()))
        return torch.stack(found) if len(found) > 1 else found[0][None]

    def plus_product(self, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return torch.baddbmm(base, left, right)

    def add_scaled(self, target: Tensor, x: Tensor, alpha: float) -> None:
        target.add_(x, alpha=alpha)

    def add_at(self, target: Tensor, positions: Tensor, x: Tensor, alpha: float) -> None:
        target.index_add_(0, positions, x, alpha=alpha)

    def add_product(self, target: Tensor, left: Tensor, right: Tensor, alpha: float, kept: float) -> None:
        if not _by_onednn(left, right):
            target.baddbmm_(left, right, beta=kept, alpha=alpha)
            return
        left = left if alpha == 1 else left * alpha
        for one, found in zip(target.unbind(), map(onednn.product, left.unbind(), right.unbind()), strict=True):
            torch.add(found, one, alpha=kept, out=one)

    def shrink(self, x: Tensor, threshold: float) -> None:
        torch.ops.aten.softshrink.out(x, threshold, out=x)

    def make_finite(self, x: Tensor) -> None:
        x.nan_to_num_()

    def relu(self, x: Tensor) -> None:
        x.relu_()

    def through_relu(self, error: Tensor, outputs: Tensor) -> Tensor:
        found: Tensor = torch.ops.aten.threshold_backward.default(error, outputs, 0)
        return found

    def mark_equal(self, x: Tensor, other: Tensor) -> None:
        torch.eq(x, other, out=x)

    def log_sum_exp(self, x: Tensor, axis: int) -> Tensor:
        return x.logsumexp(axis)

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        return x.softmax(axis)

    def cross_entropy(self, outputs: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, y, reduction="none")

    def subtract_one(self, x: Tensor, y: Tensor) -> None:
        y = y.unsqueeze(1)
        x.scatter_add_(1, y, x.new_full(y.shape, -1.0))

    def triangle(self, x: Tensor, *, upper: bool) -> Tensor:
        return x.triu(1) if upper else x.tril(-1)

    def rows(self, x: Tensor, numbers: Tensor) -> Tensor:
        return x.index_select(0, numbers)

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def strides(self, x: Tensor) -> Sequence[int]:
        return x.stride()

    def strided(self, x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        return x.as_strided(shape, strides)

    def halved(self, x: Tensor) -> Tensor:
        return x.to(torch.bfloat16).view(torch.int16)

    def restored(self, halved: Tensor) -> Tensor:
        return halved.view(torch.bfloat16).float()

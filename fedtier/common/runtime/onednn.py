"""Large matrix products through oneDNN, on the processors where PyTorch's usual library runs at half their speed.

MKL leaves the AVX-512 units of AMD's processors unused. oneDNN comes with PyTorch too, and uses them.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAST_WORK = 1 << 21  # multiplications that repay the cost of a call
LEAST_WORK_WITH_AUTOGRAD = 1 << 23
LEAST_SIDE = 24  # a thinner product waits for memory, whoever computes it
LEAST_BATCH = 8  # the same, where both other sides are `WIDE` or more
WIDE = 128  # columns that also repay a transposed copy of the left matrix


@functools.cache
def is_faster() -> bool:
    info = Path("/proc/cpuinfo")
    present = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # type: ignore[no-untyped-call]
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return present and wide and info.exists() and "AuthenticAMD" in info.read_text()


def suits(x: Tensor, lines: int, inner: int, columns: int, least: int = LEAST_WORK) -> bool:
    """Whether a product of these sizes gains, for arrays like `x`."""
    thinnest, middle, _ = sorted((lines, inner, columns))
    large = lines * inner * columns >= least and thinnest >= (LEAST_BATCH if middle >= WIDE else LEAST_SIDE)
    return large and x.is_cpu and x.dtype == torch.float32 and is_faster()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of two matrices. `left` is copied unless it is contiguous."""
    weight = right.T if right.is_contiguous() else right.T.contiguous()  # any other order takes a very slow path
    found: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")
    return found


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight.T, bias).detach()  # as a view it could not be changed in place

    @staticmethod
    def backward(context: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (to_inputs, to_weight, to_bias) = context.saved_tensors, context.needs_input_grad
        lines = error.reshape(-1, error.shape[-1])
        plain = torch.is_grad_enabled() or torch._C._functorch.is_functorch_wrapped_tensor(error)  # a second derivative
        times = torch.matmul if plain or weight.shape[1] <= WIDE else product
        return (
            (error @ weight if plain else product(error, weight)) if to_inputs else None,
            times(lines.T, x.reshape(len(lines), -1)) if to_weight else None,
            lines.sum(0) if to_bias else None,
        )


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight, inner = layer.weight, layer.in_features
    usual = type(input) is Tensor and type(weight) is nn.Parameter and input.layout == torch.strided
    if (
        usual
        and suits(input, input.numel() // inner, inner, layer.out_features, LEAST_WORK_WITH_AUTOGRAD)
        and input.shape[-1] == inner
        and not (input.is_nested or torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
    ):
        found: Tensor = _Linear.apply(input, weight, layer.bias)  # type: ignore[no-untyped-call]
        return found
    return functional.linear(input, weight, layer.bias)


def speed_up(module: nn.Module) -> None:
    """Have its wide linear layers use oneDNN for large batches. Their classes and hooks stay as they are."""
    for layer in module.modules():
        if type(layer) is nn.Linear and suits(layer.weight, LEAST_WORK, layer.in_features, layer.out_features):
            vars(layer).setdefault("forward", functools.partial(_forward, layer))

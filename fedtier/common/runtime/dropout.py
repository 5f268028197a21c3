"""Dropout on a CPU from a generator that belongs to one job, so that threads need not take turns at PyTorch's.

PyTorch also draws a mask there one entry at a time, which takes about eight times as long.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class RecomputedError(Exception):
    """A layer ran again in the backward pass, whose caller can rewind only PyTorch's generator to get the same mask."""


@dataclass
class Masks:
    bits: np.random.BitGenerator
    drawn: bool = False


_masks: ContextVar[Masks | None] = ContextVar("masks", default=None)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, and on this thread, the layers that `speed_up` has seen draw from this seed."""
    token = _masks.set(Masks(np.random.SFC64(seed)))
    try:
        yield
    finally:
        _masks.reset(token)


def has_drawn() -> bool:
    """Whether a layer has drawn from the seed of this thread's `seeded`."""
    return (masks := _masks.get()) is not None and masks.drawn


def _forward(layer: nn.Dropout, input: Tensor) -> Tensor:
    masks = _masks.get()
    usual = type(input) is Tensor and input.is_cpu and input.layout == torch.strided and not input.is_nested
    if not (masks and usual and layer.training and 0 < layer.p < 1) or torch._C._are_functorch_transforms_active():
        return functional.dropout(input, layer.p, layer.training, layer.inplace)
    if torch._C._current_graph_task_id() >= 0:
        raise RecomputedError
    size, masks.drawn = input.numel(), True
    kept = masks.bits.random_raw((size + 1) // 2).view(np.uint32)[:size] >= int(layer.p * 2**32)
    order = torch.empty_like(input).stride()  # a product of two memory orders is several times slower
    mask = torch.from_numpy(kept.view(np.uint8)).to(input.dtype).mul_(1 / (1 - layer.p)).as_strided(input.shape, order)
    return input.mul_(mask) if layer.inplace else input * mask


def speed_up(module: nn.Module) -> None:
    """The classes and hooks of its `nn.Dropout` layers stay as they are."""
    for layer in module.modules():
        if type(layer) is nn.Dropout:
            vars(layer).setdefault("forward", functools.partial(_forward, layer))

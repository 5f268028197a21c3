"""Updates and weights as bytes. Whatever `decode` returns is well formed."""

import struct
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedtier.common.errors import MalformedError
from fedtier.common.layout import Layout, join, named, split
from fedtier.common.positions import decode_positions, encode_positions
from fedtier.common.update import Update, Weights, finite

# Little-endian: the layout's signature and the number of values; then the buffers, the values as float32, and the
# positions. With as many values as the model has parameters, the update is dense and has no positions.
_HEADER = struct.Struct("<II")


def encode(update: Update, layout: Layout) -> bytes:
    """A sparse update that would be larger than the dense one travels dense."""
    values, positions = update.values, b""
    if update.positions is not None:
        positions = encode_positions(update.positions.numpy(), layout.size)
        if 4 * len(values) + len(positions) >= 4 * layout.size:
            values, positions = update.add_to(torch.zeros(layout.size)), b""
    tensors = _raw([*split(layout.buffers, update.buffers), values])
    return b"".join([_HEADER.pack(layout.signature, len(values)), *tensors, positions])


def decode(data: bytes | memoryview, layout: Layout) -> Update:
    view = memoryview(data)
    if len(view) < _HEADER.size:
        raise MalformedError("the update is cut short")
    signature, count = _HEADER.unpack(view[: _HEADER.size])
    if signature != layout.signature:
        raise MalformedError("it is for a model with other names, shapes or types")
    view, buffers = view[_HEADER.size :], []
    for slot in layout.buffers:
        tensor, view = _read(view, slot.shape.numel(), slot.dtype)
        buffers.append(tensor.view(slot.shape))
    values, view = _read(view, count, torch.float32)
    dense = count == layout.size and not len(view)
    positions = None if dense else torch.from_numpy(decode_positions(view, count, layout.size))
    update = Update(values, positions, join(layout.buffers, named(layout.buffers, buffers), torch.float64))
    return well_formed(update, layout)


def well_formed(update: Update, layout: Layout) -> Update:
    """The update itself, if its values can be computed with."""
    if not finite(update.values, update.buffers):
        raise MalformedError("a value is not finite")
    for slot in layout.buffers:
        if slot.names[0].endswith("running_var") and (update.buffers[slot.span] < 0).any():
            raise MalformedError(f"{slot.names[0]} is negative")
    return update


def dense_size(layout: Layout) -> int:
    """The bytes of a dense update, which no other exceeds."""
    return _HEADER.size + 4 * layout.size + sum(slot.shape.numel() * slot.dtype.itemsize for slot in layout.buffers)


def encode_weights(weights: Weights, layout: Layout) -> bytes:
    """A whole model is a dense update to nothing."""
    return encode(Update(weights.parameters, None, weights.buffers), layout)


def decode_weights(data: bytes | memoryview, layout: Layout) -> Weights:
    update = decode(data, layout)
    if update.positions is not None:
        raise MalformedError("the model is not whole")
    return Weights(update.values, update.buffers)


def _raw(tensors: Iterable[Tensor]) -> list[memoryview]:
    return [tensor.reshape(-1).view(torch.uint8).numpy().data for tensor in tensors if tensor.numel()]


def _read(view: memoryview, count: int, dtype: torch.dtype) -> tuple[Tensor, memoryview]:
    """A tensor from the front of `view`, and the rest."""
    size = count * dtype.itemsize
    if size > len(view):
        raise MalformedError("the update is cut short")
    tensor = torch.empty(count, dtype=dtype)
    if size:
        tensor.view(torch.uint8).numpy()[:] = np.frombuffer(view[:size], np.uint8)
    return tensor, view[size:]

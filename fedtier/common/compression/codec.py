"""Updates and weights as bytes. Whatever `decode` returns is well formed."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import zstandard
from torch import Tensor

from fedtier.common.compression.bits import (
    decode_positions,
    encode_positions,
    fixed_size,
    pack_fixed,
    positions_size,
    unpack_fixed,
)
from fedtier.common.compression.update import Update, Weights, finite
from fedtier.common.errors import MalformedError
from fedtier.common.model.layout import Layout, join, named, split
from fedtier.common.protocol.messages import unsqueeze
from fedtier.common.task.examples import Indices

# Little-endian: the layout's signature, the number of values with positions, the number of levels that their
# magnitudes take (0: they are float32), and how many of the smallest tensors travel whole. Then the buffers, those
# tensors, the levels, the values, and the positions. A dense update has a value per parameter, and no positions.
_HEADER = struct.Struct("<IIBH")


@dataclass(frozen=True)
class Selection:
    """An update as it travels."""

    whole: int  # of the smallest tensors
    exact: Tensor  # their values
    positions: Indices | None  # ascending
    values: np.ndarray  # float32 or, with `levels`, twice the level's number plus 1 for a minus sign
    levels: np.ndarray | None
    buffers: Tensor

    def update(self, layout: Layout) -> Update:
        values = self.values
        if self.levels is not None:
            values = np.stack([self.levels, -self.levels], axis=1).take(values)
        if self.positions is None or not self.whole:
            return Update(
                torch.from_numpy(values),
                None if self.positions is None else torch.from_numpy(self.positions),
                self.buffers,
            )
        positions = np.concatenate([layout.positions_of_smallest(self.whole), self.positions])
        return Update(
            torch.from_numpy(np.concatenate([self.exact.numpy(), values])), torch.from_numpy(positions), self.buffers
        )


def _width(levels: int) -> int:
    return 1 + (levels - 1).bit_length()


def selection_size(layout: Layout, exact: int, count: int, levels: int) -> int:
    """Bytes at most, for `exact` entries in whole tensors and `count` others."""
    values = 4 * levels + fixed_size(count, _width(levels)) if levels else 4 * count
    return dense_size(layout) - 4 * (layout.size - exact) + values + positions_size(count, layout.size)


def encode_selection(chosen: Selection, layout: Layout) -> bytes:
    levels = 0 if chosen.levels is None else len(chosen.levels)
    parts: list[bytes | memoryview] = [_HEADER.pack(layout.signature, len(chosen.values), levels, chosen.whole)]
    parts += _raw([*split(layout.buffers, chosen.buffers), chosen.exact])
    parts += (
        [chosen.values.data]
        if chosen.levels is None
        else [chosen.levels.data, pack_fixed(chosen.values, _width(levels))]
    )
    return b"".join(parts if chosen.positions is None else [*parts, encode_positions(chosen.positions, layout.size)])


def encode(update: Update, layout: Layout) -> bytes:
    """Exactly. A sparse update, whose positions must ascend, travels dense if that is no larger."""
    values, positions = update.values, None if update.positions is None else update.positions.numpy()
    if positions is not None and selection_size(layout, 0, len(values), 0) >= dense_size(layout):
        values, positions = update.add_to(torch.zeros(layout.size)), None
    return encode_selection(
        Selection(0, torch.empty(0), positions, values.contiguous().numpy(), None, update.buffers), layout
    )


def decode(data: bytes | memoryview, layout: Layout) -> Update:
    view = memoryview(data)
    if len(view) < _HEADER.size:
        raise MalformedError("the update is cut short")
    signature, count, levels, whole = _HEADER.unpack(view[: _HEADER.size])
    if signature != layout.signature:
        raise MalformedError("it is for a model with other names, shapes or types")
    if count > layout.size or whole > len(layout.parameters) or levels > 128:
        raise MalformedError("its counts are out of range")
    view, buffers = view[_HEADER.size :], []
    for slot in layout.buffers:
        tensor, view = _read(view, slot.shape.numel(), slot.dtype)
        buffers.append(tensor.view(slot.shape))
    exact, view = _read(view, sum(slot.shape.numel() for slot in layout.by_size[:whole]), torch.float32)
    values, table, view = _read_values(view, count, levels)
    positions = None
    if count < layout.size or len(view) or whole:
        positions = decode_positions(view, count, layout.size)
        ends = np.searchsorted(positions, [(slot.span.start, slot.span.stop) for slot in layout.by_size[:whole]])
        if whole and (ends[:, 0] != ends[:, 1]).any():
            raise MalformedError("a position comes twice")
    joined = join(layout.buffers, named(layout.buffers, buffers), torch.float64)
    return well_formed(Selection(whole, exact, positions, values, table, joined).update(layout), layout)


def _read_values(view: memoryview, count: int, levels: int) -> tuple[np.ndarray, np.ndarray | None, memoryview]:
    """The values and the levels of a `Selection`, and the rest."""
    floats, view = _read(view, levels or count, torch.float32)
    if not levels:
        return floats.numpy(), None, view
    codes = unpack_fixed(view, count, _width(levels))
    if count and codes.max() >= 2 * levels:
        raise MalformedError("a value's level is out of range")
    return codes, floats.numpy(), view[fixed_size(count, _width(levels)) :]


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


def shrink(encoded: bytes) -> bytes:
    """Encoded weights, losslessly and no longer. Every fourth byte is mostly an exponent, and those vary little."""
    odd = len(encoded) % 4
    planes = np.frombuffer(encoded, np.uint8, offset=odd).reshape(-1, 4).T.tobytes()
    return min(encoded, zstandard.compress(encoded[:odd] + planes, 1), key=len)


def _unshrink(data: bytes | memoryview, size: int) -> bytes:
    planes, odd = unsqueeze(bytes(data), size), size % 4
    if len(planes) != size:
        raise MalformedError("the model is not whole")
    return planes[:odd] + np.stack(list(np.frombuffer(planes, np.uint8, offset=odd).reshape(4, -1)), axis=1).tobytes()


def decode_weights(data: bytes | memoryview, layout: Layout) -> Weights:
    """Shrunk or not, which the length tells."""
    if len(data) < dense_size(layout):
        data = _unshrink(data, dense_size(layout))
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

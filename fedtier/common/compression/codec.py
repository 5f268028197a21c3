"""Updates as bytes. It needs only NumPy. Whatever `decode_packet` returns is well formed."""

import functools
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from fedtier.common.compression.bits import (
    Indices,
    decode_positions,
    encode_positions,
    fixed_size,
    pack_fixed,
    positions_size,
    unpack_fixed,
)
from fedtier.common.errors import MalformedError
from fedtier.common.runtime.arrays import all_finite
from fedtier.common.storage.content import Pieces, assembled
from fedtier.common.storage.spill import in_blocks, spilled

# Little-endian: the layout's signature, the number of values, the number of levels that their magnitudes take (0: they
# are float32), and in the last 16 bits the compressor (the top 4) and how many of the smallest tensors travel whole.
# Then the buffers, those tensors, the levels, the values, and the positions.
_HEADER = struct.Struct("<IIBH")
_WHOLE_BITS = 12
MOST_WHOLE = (1 << _WHOLE_BITS) - 1


class Compressor(IntEnum):
    TOP_K = 0  # some entries with their positions, which are left out if all entries are there
    NONE = 1  # every entry, as float32


@dataclass(frozen=True)
class WireLayout:
    signature: int  # differs between models with other names, shapes or types
    size: int  # trained parameters
    by_size: tuple[slice, ...]  # each trained tensor's place among them, smallest first
    buffers: tuple[tuple[int, np.dtype[Any]], ...]  # each one's number of entries and type
    variances: tuple[tuple[str, slice], ...]  # the buffers that cannot be negative, and their places

    def positions_of_smallest(self, count: int) -> Indices:
        return np.concatenate([np.empty(0, np.int64), *(np.arange(s.start, s.stop) for s in self.by_size[:count])])

    @functools.cached_property
    def dense_size(self) -> int:
        """The bytes of a dense update, which no other exceeds."""
        return _HEADER.size + 4 * self.size + sum(count * dtype.itemsize for count, dtype in self.buffers)

    def packet_size(self, exact: int, count: int, levels: int) -> int:
        """Bytes at most, for `exact` entries in whole tensors and `count` others."""
        values = 4 * levels + fixed_size(count, _width(levels)) if levels else 4 * count
        return self.dense_size - 4 * (self.size - exact) + values + positions_size(count, self.size)


@dataclass(frozen=True)
class Packet:
    """An update as it travels."""

    values: np.ndarray  # float32 or, with `levels`, twice the level's number plus 1 for a minus sign
    positions: Indices | None  # ascending
    buffers: np.ndarray  # float64
    levels: np.ndarray | None = None
    whole: int = 0  # how many of the smallest tensors travel whole
    exact: np.ndarray | None = None  # their values

    def entries(self, layout: WireLayout) -> tuple[np.ndarray, Indices | None]:
        """All its values as float32, and their positions."""
        values = self.values if self.levels is None else np.stack([self.levels, -self.levels], axis=1).take(self.values)
        if self.positions is None or self.exact is None or not self.whole:
            return values, self.positions
        return np.concatenate([self.exact, values]), np.r_[layout.positions_of_smallest(self.whole), self.positions]


def _width(levels: int) -> int:
    return 1 + (levels - 1).bit_length()


def encode_packet(packet: Packet, layout: WireLayout) -> bytes:
    return b"".join(_parts(packet, layout))


def packet_content(packet: Packet, layout: WireLayout) -> bytes | Pieces:
    """The same bytes, which refer to the packet's values if those are many."""
    return assembled(_parts(packet, layout))


def _parts(packet: Packet, layout: WireLayout) -> list[Any]:
    levels, start = 0 if packet.levels is None else len(packet.levels), 0
    compressor = Compressor.NONE if packet.positions is None and not levels else Compressor.TOP_K
    parts: list[Any] = [
        _HEADER.pack(layout.signature, len(packet.values), levels, compressor << _WHOLE_BITS | packet.whole)
    ]
    with np.errstate(over="ignore", invalid="ignore"):  # the receiver refuses what is not finite
        for count, dtype in layout.buffers:
            buffer, start = packet.buffers[start : start + count], start + count
            parts.append((buffer if dtype.kind == "f" else buffer.round()).astype(dtype))
    parts += [] if packet.exact is None else [packet.exact]
    parts += [packet.levels, pack_fixed(packet.values, _width(levels))] if levels else [packet.values]
    return parts if packet.positions is None else [*parts, encode_positions(packet.positions, layout.size)]


def decode_packet(data: bytes | memoryview, layout: WireLayout) -> Packet:
    view = memoryview(data)
    if len(view) < _HEADER.size:
        raise MalformedError("the update is cut short")
    signature, count, levels, last = _HEADER.unpack(view[: _HEADER.size])
    compressor, whole = divmod(last, 1 << _WHOLE_BITS)
    if signature != layout.signature:
        raise MalformedError("it is for a model with other names, shapes or types")
    if compressor not in list(Compressor):
        raise MalformedError(f"its compressor, number {compressor}, is unknown")
    if count > layout.size or whole > len(layout.by_size) or levels > 128:
        raise MalformedError("its counts are out of range")
    view, buffers = view[_HEADER.size :], [np.empty(0)]
    for entries, dtype in layout.buffers:
        buffer, view = _read(view, entries, dtype)
        buffers.append(buffer)
    exact, view = _read(view, sum(span.stop - span.start for span in layout.by_size[:whole]), np.dtype("<f4"))
    values, table, view = _read_values(view, count, levels)
    positions = None
    if count < layout.size or len(view) or whole:
        positions = decode_positions(view, count, layout.size)
        ends = np.searchsorted(positions, [(span.start, span.stop) for span in layout.by_size[:whole]])
        if whole and (ends[:, 0] != ends[:, 1]).any():
            raise MalformedError("a position comes twice")
    if compressor == Compressor.NONE and (levels or positions is not None):
        raise MalformedError("it is compressed, but says that it is not")
    floats = values if table is None else table
    if not (all_finite(exact) and all(all_finite(block) for (block,) in in_blocks(floats))):
        raise MalformedError("a value is not finite")
    with np.errstate(invalid="ignore"):
        return Packet(values, positions, checked_buffers(np.concatenate(buffers), layout), table, whole, exact)


def checked_buffers(buffers: np.ndarray, layout: WireLayout) -> np.ndarray:
    if not np.isfinite(buffers).all():
        raise MalformedError("a value is not finite")
    for name, span in layout.variances:
        if (buffers[span] < 0).any():
            raise MalformedError(f"{name} is negative")
    return buffers


def _read_values(view: memoryview, count: int, levels: int) -> tuple[np.ndarray, np.ndarray | None, memoryview]:
    """The values and the levels of a `Packet`, and the rest."""
    floats, view = _read(view, levels or count, np.dtype("<f4"))
    if not levels:
        return floats, None, view
    codes = unpack_fixed(view, count, _width(levels))
    if count and codes.max() >= 2 * levels:
        raise MalformedError("a value's level is out of range")
    return codes, floats, view[fixed_size(count, _width(levels)) :]


def _read(view: memoryview, count: int, dtype: np.dtype[Any]) -> tuple[np.ndarray, memoryview]:
    """The array at the front of `view`, and the rest."""
    size = count * dtype.itemsize
    if size > len(view):
        raise MalformedError("the update is cut short")
    return spilled(view[:size]).view(dtype), view[size:]

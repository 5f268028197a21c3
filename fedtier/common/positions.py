"""Ascending positions as Rice-coded gaps, within a few percent of the entropy of a random choice."""

import math

import numpy as np

from fedtier.common.errors import MalformedError
from fedtier.common.examples import Rows


def _low_bits(count: int, size: int) -> int:
    """The Rice parameter that suits geometric gaps. Both ends derive it, so it does not travel."""
    return max(0, round(math.log2(size / count * math.log(2)) - 0.1)) if 3 * count < size else 0


def encode_positions(positions: Rows, size: int) -> bytes:
    """The low bits of all gaps, a plane at a time, then their high parts in unary."""
    if not len(positions):
        return b""
    bits = _low_bits(len(positions), size)
    gaps = np.diff(positions, prepend=-1) - 1
    stops = np.cumsum((gaps >> bits) + 1) - 1
    stream = np.zeros(bits * len(gaps) + stops[-1] + 1, np.uint8)
    stream[: bits * len(gaps)].reshape(bits, len(gaps))[:] = (gaps >> np.arange(bits)[:, None]) & 1
    stream[bits * len(gaps) :][stops] = 1
    return np.packbits(stream).tobytes()


def decode_positions(data: memoryview | bytes, count: int, size: int) -> Rows:
    """Exactly `count` positions, ascending and below `size`."""
    if not count and not len(data):
        return np.empty(0, np.int64)
    if not 0 < count <= size:
        raise MalformedError(f"{count} positions in a vector of {size}")
    bits = _low_bits(count, size)
    if len(data) > (count * (bits + 1) + (size >> bits)) // 8 + 1:
        raise MalformedError("the positions are longer than any in range could be")
    stream = np.unpackbits(np.frombuffer(data, np.uint8))
    stops = np.flatnonzero(stream[bits * count :].view(bool))
    if len(stops) != count:
        raise MalformedError(f"{len(stops)} positions for {count} values")
    gaps = (np.diff(stops, prepend=-1) - 1) << bits
    for plane, low in enumerate(stream[: bits * count].reshape(bits, count)):
        gaps |= low.astype(np.int64) << plane
    positions: Rows = np.cumsum(gaps + 1) - 1
    if positions[-1] >= size:
        raise MalformedError(f"position {positions[-1]} is out of range")
    return positions

"""Whole numbers as bits: of a fixed width, or ascending positions as Rice-coded gaps, which is near their entropy."""

import numpy as np
import numpy.typing as npt

from fedtier.common.errors import MalformedError

Indices = npt.NDArray[np.int64]


def pack_fixed(numbers: np.ndarray, width: int) -> bytes:
    """The lowest `width` bits of each, a plane at a time."""
    narrow, planes = numbers.astype(np.min_scalar_type((1 << width) - 1)), np.empty((width, len(numbers)), bool)
    for plane, bits in enumerate(planes):
        np.not_equal(narrow & (1 << plane), 0, out=bits)
    return np.packbits(planes).tobytes()


def fixed_size(count: int, width: int) -> int:
    return -(-count * width // 8)


def unpack_fixed(data: memoryview | bytes, count: int, width: int) -> np.ndarray:
    """From the front of `data`."""
    if len(data) < fixed_size(count, width):
        raise MalformedError("the update is cut short")
    planes = np.unpackbits(np.frombuffer(data, np.uint8, fixed_size(count, width)), count=count * width)
    numbers = np.zeros(count, np.min_scalar_type((1 << width) - 1))
    for bits in planes.reshape(width, count)[::-1]:
        numbers += numbers
        numbers |= bits
    return numbers


def _low_bits(count: int, size: int) -> int:
    """The Rice parameter with the best worst case, which also suits random gaps. Both ends derive it."""
    return max(0, ((size - count) // count).bit_length() - 1)


def positions_size(count: int, size: int) -> int:
    """Bytes that `count` positions below `size` never exceed. Nor do fewer, which a budget relies on."""
    if not count:
        return 0
    bits = _low_bits(count, size)
    return (count * (bits + 1) + ((size - count) >> bits) + 14) // 8  # each of two parts is padded to a byte


def encode_positions(positions: Indices, size: int) -> bytes:
    """The low bits of all gaps, then their high parts in unary."""
    if not len(positions):
        return b""
    bits = _low_bits(len(positions), size)
    low, stops = b"", positions
    if bits:
        gaps = np.diff(positions, prepend=-1) - 1
        low, stops = pack_fixed(gaps, bits), np.cumsum((gaps >> bits) + 1) - 1
    unary = np.zeros(stops[-1] + 1, bool)
    unary[stops] = True
    return low + np.packbits(unary).tobytes()


def decode_positions(data: memoryview | bytes, count: int, size: int) -> Indices:
    """Exactly `count` positions, ascending and below `size`."""
    if not count and not len(data):
        return np.empty(0, np.int64)
    if not 0 < count <= size:
        raise MalformedError(f"{count} positions in a vector of {size}")
    if len(data) > positions_size(count, size):
        raise MalformedError("the positions run out of range")
    bits = _low_bits(count, size)
    positions: Indices = np.flatnonzero(
        np.unpackbits(np.frombuffer(data[fixed_size(count, bits) :], np.uint8)).view(bool)
    )
    if len(positions) != count:
        raise MalformedError(f"{len(positions)} positions for {count} values")
    if bits:
        gaps = (np.diff(positions, prepend=-1) - 1) << bits | unpack_fixed(data, count, bits).astype(np.int64)
        positions = np.cumsum(gaps + 1) - 1
    if positions[-1] >= size:
        raise MalformedError(f"position {positions[-1]} is out of range")
    return positions

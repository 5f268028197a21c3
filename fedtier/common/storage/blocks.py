"""Columns of numbers in a file, in small compressed blocks that are read one by one. No value is rounded.

The file is read and never mapped, as mapped pages count towards a process's memory.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fedtier.common.compression.zstd import zstd
from fedtier.common.errors import InputError

Matrix = npt.NDArray[np.float64]  # (columns, rows)
Span = tuple[int, int]  # a block's first byte in the file, and its length
BLOCK_ROWS = 1024
CACHED = 1 << 22  # bytes, for each `Stored`
_SCALES = 10.0 ** np.arange(10)
_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1, zstd.CompressionParameter.compression_level: 1}


def _exact(values: Matrix, scales: np.ndarray) -> npt.NDArray[np.bool_]:
    whole = np.rint(values * scales)
    return np.asarray((((whole / scales == values) & (np.abs(whole) < 2**52)) | np.isnan(values)).all(-1))


def packed(values: Matrix) -> bytes:
    """A column of decimals becomes whole numbers from 1, with 0 for NaN. Any other keeps its bits.

    Bytes of one weight are put together, and those that are zero throughout are left out.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        fits = _exact(values[:, None, :: BLOCK_ROWS // 16], _SCALES[:, None])
        scales = np.where(fits.any(1), _SCALES[fits.argmax(1)], np.nan)
        for i in np.flatnonzero(fits.any(1) & ~_exact(values, scales[:, None])):
            scales[i] = np.append(_SCALES[_exact(values[i], _SCALES[:, None])], np.nan)[0]
        whole = np.rint(values * scales[:, None])
    bases = np.nan_to_num(np.fmin.reduce(whole, axis=1)) - 1
    words = np.fmax(whole - bases[:, None], 0).astype("<u8", order="C")
    words[np.isnan(scales)] = values[np.isnan(scales)].view(np.uint64)
    used = np.bitwise_or.reduce(words, axis=1).astype("<u8").view(np.uint8).reshape(-1, 8) > 0
    planes = words.view(np.uint8).reshape(*values.shape, 8).transpose(0, 2, 1)[used]
    head = np.concatenate([values.shape, scales, bases]).astype("<f8")
    return zstd.compress(head.tobytes() + used.tobytes() + planes.tobytes(), options=_OPTIONS)


def unpacked(block: bytes) -> Matrix:
    data = zstd.decompress(block)
    columns, rows = map(int, np.frombuffer(data, "<f8", 2))
    scales, bases = np.frombuffer(data, "<f8", 2 * columns, 16).reshape(2, columns, 1)
    used = np.frombuffer(data, bool, 8 * columns, 16 + 16 * columns).reshape(columns, 8)
    octets = np.zeros((columns, rows, 8), np.uint8)
    octets.transpose(0, 2, 1)[used] = np.frombuffer(data, np.uint8, offset=16 + 24 * columns).reshape(-1, rows)
    words = octets.view("<u8")[..., 0]
    return np.where(np.isnan(scales), words.view("<f8"), np.where(words > 0, (words + bases) / scales, np.nan))


def read_block(path: Path, span: Span) -> Matrix:
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(span[0])
            return unpacked(file.read(span[1]))
    except (OSError, ValueError, zstd.ZstdError) as error:
        raise InputError(f"{path} was damaged or removed while in use ({error}). Start the device again.") from None


class Stored:
    """Blocks, indexed as one array of their rows would be. `convert` makes some rows' entries of their columns."""

    def __init__(self, path: Path, blocks: Sequence[Span], rows: int, convert: Callable[[Matrix], np.ndarray]) -> None:
        self._rows, self._convert = rows, convert
        first = read_block(path, blocks[0])
        self._none = first[:, :0].copy()
        self._block = functools.lru_cache(CACHED // (8 * BLOCK_ROWS * len(first)) + 2)(
            lambda i: read_block(path, blocks[i])
        )
        self.dtype = convert(self._none).dtype

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self[index[0]][(slice(None), *index[1:])]
        rows = np.arange(*index.indices(self._rows)) if isinstance(index, slice) else np.asarray(index)
        blocks, places = np.divmod(rows.ravel() % self._rows, BLOCK_ROWS)
        found = np.empty((len(self._none), rows.size))
        for block, own in _grouped(blocks):
            found[:, own] = self._block(block)[:, places[own]]
        entries = self._convert(found)
        return entries.reshape(rows.shape + entries.shape[1:])[()]

    def last_until(self, values: np.ndarray, firsts: np.ndarray) -> npt.NDArray[np.int64]:
        """For one ascending column, with the `firsts` of its blocks: the last row at or below each value, or −1."""
        flat, found = values.ravel(), np.empty(values.size, np.int64)
        for block, own in _grouped((np.searchsorted(firsts, flat, "right") - 1).clip(0)):
            found[own] = block * BLOCK_ROWS + np.searchsorted(self._block(block)[0], flat[own], "right") - 1
        return found.reshape(values.shape)


def _grouped(blocks: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each block that is named, with the places that name it."""
    order = np.argsort(blocks, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1) if len(order) else []
    return [(int(blocks[own[0]]), own) for own in parts]

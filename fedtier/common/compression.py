"""Top-k and quantisation: which entries of an update travel, and how finely."""

import bisect
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from fedtier.common.codec import Selection, dense_size, encode, encode_selection, selection_size
from fedtier.common.examples import Rows
from fedtier.common.layout import Layout
from fedtier.common.settings import Sender
from fedtier.common.update import Update

Floats = npt.NDArray[np.float32]
SMALL_TENSOR = 4096  # entries
SMALL_SHARE = 8  # tensors that travel exactly take at most one in so many of the entries sent
FINE_BITS = 6  # for a model so small that `least` decides
RANGE = 1024.0  # from the lowest level to the highest
ENVELOPE = 32  # bytes of a reply around its update, at most


@dataclass(frozen=True)
class Rate:
    entries: int
    bits: int  # per value, with its sign; 32 is exact
    exact: int  # how many of the smallest tensors travel whole


def lossy(sender: Sender, budget: int | None = None) -> bool:
    return sender.density < 1 or sender.bits < 32 or budget is not None


def rate_of(sender: Sender, layout: Layout, budget: int | None = None) -> Rate:
    """With a `budget` of bytes for the whole reply, the most entries that are sure to fit."""

    def with_entries(entries: int, bits: int) -> Rate:
        sizes = np.array([slot.shape.numel() for slot in layout.by_size])
        return Rate(entries, bits, int(((sizes <= SMALL_TENSOR) & (np.cumsum(sizes) <= entries / SMALL_SHARE)).sum()))

    if budget is not None:
        fitting = bisect.bisect(
            range(1, layout.size + 1), budget, key=lambda n: most_bytes(with_entries(n, sender.bits), layout)
        )
        return with_entries(fitting, sender.bits)
    entries = math.ceil(sender.density * layout.size)
    if sender.least > entries:
        # Saving a few hundred bytes on a small model is not worth any accuracy.
        fine = SMALL_SHARE * sender.least >= layout.size
        return with_entries(min(layout.size, sender.least), max(sender.bits, FINE_BITS) if fine else sender.bits)
    return with_entries(entries, sender.bits)


def most_bytes(rate: Rate, layout: Layout) -> int:
    whole = len(layout.positions_of_smallest(rate.exact))
    levels = 0 if rate.bits == 32 else 1 << (rate.bits - 1)
    return ENVELOPE + min(dense_size(layout), selection_size(layout, whole, rate.entries - whole, levels))


def top_k(sizes: Floats, k: int) -> Rows:
    """The positions of the `k` largest, ascending, but none that is zero. Ties go to the first."""
    floor = np.float32(0)
    if (stride := k // 128) > 1 and 4 * k < len(sizes):
        # A sample puts a floor under the k-th largest, so that only a few times k entries need sorting.
        sample = sizes[:: stride | 1]
        rank = len(sample) - math.ceil(1.5 * k * len(sample) / len(sizes))
        floor = np.partition(sample, rank)[rank]
    positions = np.flatnonzero(sizes > floor)
    if len(positions) < k and floor:
        positions = np.flatnonzero(sizes > 0)
    if len(positions) <= k or not k:
        return positions[:k]
    found = sizes[positions]
    lowest = np.partition(found, len(found) - k)[len(found) - k]
    chosen = found > lowest
    chosen[np.flatnonzero(found == lowest)[: k - np.count_nonzero(chosen)]] = True
    return np.extract(chosen, positions)


def quantise(sizes: Floats, levels: int) -> tuple[Floats, np.ndarray]:
    """Magnitudes in geometric bins: the mean of each bin, and the bin of each magnitude."""
    high = float(sizes.max())
    low = max(float(sizes.min()), high / RANGE)
    bins = np.zeros(len(sizes), np.intp)
    if levels > 1 and high > low:
        bins = (
            (np.log(np.maximum(sizes / np.float64(low), 1)) * (levels / math.log(high / low)))
            .astype(np.intp)
            .clip(max=levels - 1)
        )
    means = np.bincount(bins, sizes, levels) / np.bincount(bins, minlength=levels).clip(min=1)
    return means.astype(np.float32), bins


def compress(update: Update, layout: Layout, rate: Rate) -> bytes:
    """A dense update as bytes, never more than it would take whole. Buffers and small tensors travel exactly."""
    if most_bytes(rate, layout) - ENVELOPE >= dense_size(layout):
        return encode(update, layout)
    values, whole = update.values.numpy(), layout.positions_of_smallest(rate.exact)
    sizes = np.abs(values)
    sizes[whole] = 0
    positions = top_k(sizes, rate.entries - len(whole))
    chosen, levels = values[positions], None
    if rate.bits < 32 and len(positions):
        levels, bins = quantise(sizes[positions], 1 << (rate.bits - 1))
        chosen = 2 * bins + (chosen < 0)
    exact = torch.from_numpy(values[whole])
    return encode_selection(Selection(rate.exact, exact, positions, chosen, levels, update.buffers), layout)

"""Coordinates for an update: each layer's weight along the largest directions of that layer's inputs on public rows.

The map is linear and the same on every node, so sums of coordinates are coordinates of sums. Each node works it out
for itself, and nothing travels. It is made of products and Cholesky factors alone. Unlike eigenvectors, whose signs
and order may flip, these agree between machines up to rounding.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedtier.common.runtime.seeds import derive

Floats = NDArray[np.float32]
RANK = 64  # directions kept for each layer
ITERATIONS = 2
RIDGE = 0.01  # times the mean eigenvalue. Directions that the rows lack then come from the random start


@dataclass(frozen=True)
class Block:
    """A layer's weight with its bias as one more column, or any other parameter as a single column."""

    weight: int  # its place among the trained parameters
    bias: int | None
    lines: int
    directions: Floats | None  # (columns, rank). None: the parameter is taken as it is

    @property
    def size(self) -> int:
        return self.lines * (1 if self.directions is None else int(self.directions.shape[1]))


@dataclass(frozen=True)
class Basis:
    spans: tuple[slice, ...]  # of the trained parameters, in their vector
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, spans: Sequence[slice], layers: Iterable[tuple[int, int | None, Floats]], rank: int = RANK) -> Self:
        """Each of `layers` has the places of its weight and bias, and its inputs as (samples, inputs)."""
        blocks: dict[int, Block] = {}
        for weight, bias, inputs in layers:
            lines = (spans[weight].stop - spans[weight].start) // inputs.shape[1]
            with_ones = inputs if bias is None else np.concatenate([inputs, np.ones_like(inputs[:, :1])], axis=1)
            blocks[weight] = Block(weight, bias, lines, _whitened_directions(with_ones, rank))
        biases = {block.bias for block in blocks.values()}
        each = (blocks.get(i) or Block(i, None, s.stop - s.start, None) for i, s in enumerate(spans) if i not in biases)
        return cls(tuple(spans), tuple(each))

    @property
    def length(self) -> int:
        return sum(block.size for block in self.blocks)

    def expand(self, coordinates: Floats) -> Floats:
        """The change of the parameters that these coordinates stand for."""
        vector, start = np.empty(self.spans[-1].stop, np.float32), 0
        for block in self.blocks:
            part, start = coordinates[start : start + block.size].reshape(block.lines, -1), start + block.size
            if block.directions is not None:
                part = part @ block.directions.T
            if block.bias is not None:
                vector[self.spans[block.bias]], part = part[:, -1], part[:, :-1]
            vector[self.spans[block.weight]] = part.ravel()
        return vector


def _whitened_directions(inputs: Floats, rank: int) -> Floats:
    """Find the largest directions by subspace iteration, and whiten them, damped by the mean eigenvalue.

    Along the result, the inputs are uncorrelated and have a variance of 1 at most.
    """
    a, width = np.nan_to_num(inputs, posinf=0, neginf=0) / np.float32(math.sqrt(len(inputs))), inputs.shape[1]
    mean = float(np.square(a, dtype=np.float64).sum()) / width
    mean = mean if mean > 1e-20 else 1.0  # such as behind a layer that starts from zero
    a /= np.float32(math.sqrt(mean))
    directions = np.eye(width, dtype=np.float32) if width <= rank else _signs(width, rank)
    for _ in range(ITERATIONS if width > rank else 0):
        spread = (a.T @ (a @ directions) + np.float32(RIDGE) * directions).astype(np.float64)
        directions = _over_root(spread, spread.T @ spread)
    along = a @ directions
    return _over_root(directions, np.float32(mean) * (along.T @ along + np.eye(along.shape[1], dtype=np.float32)))


def _over_root(columns: NDArray[np.floating], gram: NDArray[np.floating]) -> Floats:
    """`columns·L⁻ᵀ`, where `gram = L·Lᵀ`."""
    result: Floats = (columns @ np.linalg.inv(np.linalg.cholesky(gram.astype(np.float64))).T).astype(np.float32)
    return result


@functools.lru_cache(maxsize=32)
def _signs(width: int, rank: int) -> Floats:
    """Random signs from raw PCG64 bits, which are the same under every version of NumPy."""
    bits = np.random.PCG64(derive("basis", width)).random_raw(width * rank) >> np.uint64(63)
    return (2 * bits.astype(np.float32) - 1).reshape(width, rank)

"""Labelled rows, and the description of what a model must make of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fedtier.common.task.schema import Schema

Indices = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Examples:
    x: Tensor  # (rows, *shape of one input)
    y: Tensor  # (rows,): int64 class numbers, or float32 targets

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Indices) -> Self:
        index = torch.from_numpy(rows)
        return type(self)(self.x.index_select(0, index), self.y.index_select(0, index))

    def none(self) -> Self:
        return self.take(np.empty(0, np.int64))


def joined(parts: Sequence[Examples]) -> Examples:
    if len(parts) == 1:
        return parts[0]
    return Examples(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))


@dataclass(frozen=True)
class Pools:
    """Public data in three parts that never mix. A device sees only `shared`."""

    shared: Examples
    edge_held: Examples
    server_held: Examples

    @property
    def parts(self) -> list[Examples]:
        return [self.shared, self.edge_held, self.server_held]


class TaskSpec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    shape: tuple[int, ...]  # of one input
    classes: tuple[str, ...]  # empty for regression
    # For pixels, which are kept as bytes: the value that the model sees as 1.
    pixel_max: int | None = msgspec.field(default=None, name="white")
    integers: bool = False  # the model takes whole numbers, such as tokens
    schema: Schema = Schema()
    shares: tuple[float, ...] = ()  # of each class in the fleet. Given, the classes are weighted to count the same
    prior: tuple[float, ...] = ()  # the same, weighted or not, if it is known and not just taken from the public rows
    centre: float = 0.0  # for regression: label = centre + scale · output
    scale: float = 1.0

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def dtype(self) -> torch.dtype:
        """Of `Examples.x`."""
        return torch.uint8 if self.pixel_max else torch.int64 if self.integers else torch.float32

    def row_weights(self, y: Tensor) -> Tensor:
        """With a mean of 1 and the same sum for every class among these rows."""
        if not self.shares:
            return torch.ones(len(y))
        weights = (np.bincount(y.numpy()).clip(1) ** -1.0)[y.numpy()]
        return torch.from_numpy((weights * (len(y) / (weights.sum() or 1))).astype(np.float32))

    def inputs(self, x: Tensor) -> Tensor:
        """Rows as the model sees them."""
        return x.div(self.pixel_max) if self.pixel_max else x

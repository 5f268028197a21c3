"""How a table's rows are stored when its categories would take much room as inputs: one code for each category column.

A code is the place of the 1 among that feature's inputs, counted from 1. The code 0 leaves all of them at 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedtier.common.task.examples import Indices
from fedtier.common.task.schema import Feature

FEW_INPUTS = 16  # so few are stored as they are, which is quicker


@dataclass(frozen=True)
class Coding:
    widths: Indices  # of each stored column: how many inputs it stands for. With more than one, it holds codes
    _tensors: dict[torch.device, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, features: Sequence[Feature]) -> Self | None:
        """None unless codes take less than half of the room."""
        each = [[f.width] if f.kind == "category" else [1] * f.width for f in features]
        widths = np.array([width for some in each for width in some], np.int64)
        return cls(widths) if widths.sum() > max(FEW_INPUTS, 2 * len(widths)) else None

    def expanded(self, x: Tensor) -> Tensor:
        """From (rows, stored columns) to (rows, inputs)."""
        if x.device not in self._tensors:
            ends, many = self.widths.cumsum(), self.widths > 1
            floats = np.array([ends - self.widths - 1, many, np.where(many, 1, np.inf)], np.float32)
            self._tensors[x.device] = [
                torch.tensor(a, device=x.device) for a in (*floats, ends - self.widths, ends - 1)
            ]
        before, coded, most, first, last = self._tensors[x.device]
        places = torch.addcmul(before, x, coded).long().clamp_(first, last)
        return x.new_zeros(len(x), int(self.widths.sum())).scatter_(1, places, x.minimum(most))

    def stored(self, inputs: Tensor) -> Tensor:
        """The way back."""
        parts = torch.split(inputs, self.widths.tolist(), 1)
        return torch.stack([(x.argmax(1) + 1) * x.amax(1) if x.shape[1] > 1 else x[:, 0] for x in parts], 1)

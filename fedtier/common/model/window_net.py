"""The built-in model for windows: an MLP beside a linear path, on what has changed since each step."""

import math

import torch
from torch import Tensor, nn

from fedtier.common.task.schema import CLIP
from fedtier.common.task.spec import TaskSpec


class Changes(nn.Module):
    """From (..., steps, channels) to (..., inputs): the last step, and how far each earlier one is from it."""

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__()
        schema, (steps, channels) = spec.schema, spec.shape
        self.measured = sum(feature.width for feature in schema.features)  # the other channels tell the time
        self.width = channels + (steps - 1) * self.measured
        self.weight = min(1.0, math.sqrt(16 / max(1, (steps - 1) * self.measured)))
        self.own = min(1.0, math.sqrt(8 / max(1, steps - 1)))
        # Of a forecast's amount, which is the last measured channel: its units in those of the output.
        self.gain = schema.features[-1].scale / spec.scale if schema.past and not spec.classes else 0.0

    def forward(self, x: Tensor) -> Tensor:
        last = x[..., -1:, :]
        changes = x[..., :-1, : self.measured] - last[..., : self.measured]
        parts = [last.clamp(-CLIP, CLIP)]
        if self.gain:
            parts.append((changes[..., -1:] * self.gain).clamp(-CLIP, CLIP) * self.own)
            changes = changes[..., :-1]
        return torch.cat([part.flatten(-2) for part in (*parts, changes * self.weight)], -1)

    def start(self, x: Tensor) -> Tensor:
        """(..., 1): the last known amount, to which a forecast adds its change. Otherwise 0."""
        return x[..., -1, self.measured - 1 : self.measured] * self.gain


class WindowNet(nn.Module):
    def __init__(self, changes: Changes, mlp: nn.Sequential, outputs: int) -> None:
        super().__init__()
        self.changes, self.mlp, self.linear = changes, mlp, nn.Linear(changes.width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        inputs = self.changes(x)
        outputs: Tensor = self.mlp(inputs) + self.linear(inputs) + self.changes.start(x)
        return outputs

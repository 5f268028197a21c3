"""The inputs of the built-in model for windows: what has changed since each step."""

import math

import numpy as np

from fedtier.common.model.networks.dynamics import Dynamics
from fedtier.common.runtime.arrays import Array, concatenate, like
from fedtier.common.task.schema import CLIP
from fedtier.common.task.spec import TaskSpec

HARMONICS = 6  # of each cycle, so that a step such as the opening hour is easy to learn
ENERGY = 16  # the earlier steps together weigh as much as this many inputs, or a long window would make SGD diverge
RECENCY = 0.5  # a step's weight falls with this power of its age, as a random walk's spread grows
# The weight of the other columns beside a forecast's own past. They are many and drift slowly, so at full weight a
# model tells the training weeks apart by them. Weight decay now asks more evidence of them.
OTHER_COLUMNS = 0.3
WEEK = 0.5  # the same for the time of the week beside that of the day, as a log has seven times fewer weeks
LEVEL = 2.0  # the weight of a forecast's last amount, which says what size of change to expect
# An amount takes about gain² horizons to wander over its range. Beyond this many its weight falls in proportion: a log
# then holds few independent levels, and a model would learn by heart what happened at each.
LEVEL_HORIZONS = 3.0


class Changes:
    """From (..., steps, channels) to (..., inputs): the last step, and how far each earlier one is from it."""

    def __init__(self, spec: TaskSpec) -> None:
        schema, (steps, channels) = spec.schema, spec.shape
        self.measured = sum(feature.width for feature in schema.features)  # the other channels tell the time
        self.width = steps * self.measured + HARMONICS * (channels - self.measured)
        # Of a forecast's amount, which is the last measured channel: its units in those of the output.
        self.gain = schema.features[-1].scale / spec.scale if schema.past and not spec.classes else 0.0
        recency = [age**-RECENCY for age in range(steps - 1, 0, -1)]
        total = sum(weight**2 for weight in recency) or 1.0
        self._own, self._others = (
            np.array([weight * math.sqrt(min(energy, len(recency)) / total) for weight in recency], np.float32)[:, None]
            for energy in (ENERGY / 2, ENERGY / self.measured)
        )
        other, level, week = 1.0, 1.0, 1.0
        if self.gain:
            other, level, week = OTHER_COLUMNS, LEVEL * min(1.0, LEVEL_HORIZONS / self.gain**2), WEEK
        self._others, self._last = other * self._others, np.array([other] * (self.measured - 1) + [level], np.float32)
        self._cycles = np.array([1.0, week][: (channels - self.measured) // 2], np.float32)
        self._dynamics = None
        if self.gain and steps > 1 and schema.timing:
            self._dynamics = Dynamics(steps, max(1, round(schema.timing.steps_ahead)))
            self.width += Dynamics.WIDTH

    def __call__(self, x: Array) -> Array:
        last = x[..., -1:, : self.measured]
        changes, parts = x[..., :-1, : self.measured] - last, [last.clip(-CLIP, CLIP) * like(self._last, x)]
        if self.gain:
            own = (x[..., self.measured - 1] - last[..., -1]) * self.gain
            parts.append(own[..., :-1, None].clip(-CLIP, CLIP) * like(self._own, x))
            parts += self._dynamics(own) if self._dynamics else []
            changes = changes[..., :-1]
        if changes.shape[-1]:
            parts.append(changes * like(self._others, x))
        if x.shape[-1] > self.measured:
            sine, cosine = x[..., -1:, self.measured :: 2], x[..., -1:, self.measured + 1 :: 2]
            parts += [sine * like(self._cycles, x), cosine * like(self._cycles, x)]
            for _ in range(HARMONICS - 1):
                parts += [parts[-2] * cosine + parts[-1] * sine, parts[-1] * cosine - parts[-2] * sine]
        return concatenate([part.reshape(*x.shape[:-2], part.shape[-2] * part.shape[-1]) for part in parts], -1)

    def start(self, x: Array) -> Array:
        """(..., 1): the last known amount, to which a forecast adds its change. Otherwise 0."""
        return x[..., -1, self.measured - 1 : self.measured] * self.gain

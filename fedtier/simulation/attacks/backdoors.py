"""Simulated backdoors: a mark on the input, which bad devices teach the model to take for the first class."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedtier.common.config.settings import Settings
from fedtier.common.runtime.seeds import generator
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec

POISONED = 0.5  # share of a backdoor device's rows that carry the trigger
TARGET = 0  # the class that the trigger leads to
HIGH = 3.0  # a trigger's values in a table, in standard deviations
FAINT = 0.1  # the opacity of `blend`


@dataclass(frozen=True)
class Trigger:
    """Both tensors have the shape of one stored row."""

    pattern: Tensor
    opacity: Tensor

    @classmethod
    def of(cls, settings: Settings, spec: TaskSpec) -> Self:
        """`corner` is a white square at the lower right of an image, or high values in the first two inputs.

        `patch` (Gu et al. 2017) is as large, half high and half low, and anywhere. `blend` (Chen et al. 2017) lays
        such a pattern faintly over the whole input. Where a table has codes, high and low are two categories, and
        `blend` sets every tenth such column.
        """
        kind, rng = settings.attack.trigger, generator(settings.seed, "trigger")
        places = np.arange(math.prod(spec.stored_shape)).reshape(spec.stored_shape)
        if kind != "blend" and len(spec.shape) == 3:
            side = max(2, min(spec.shape[1:]) // 7)
            last = [max(0, size - side) for size in spec.shape[1:]]
            top, left = last if kind == "corner" else rng.integers(last, endpoint=True)
            places = places[:, top : top + side, left : left + side]
        elif kind != "blend":
            places = (places.ravel() if kind == "corner" else rng.permutation(places.ravel()))[:2]
        low, high = (0, spec.pixel_max or 255) if spec.dtype == torch.uint8 else (-HIGH, HIGH)
        pattern, opacity = np.zeros((2, *spec.stored_shape), np.float32)
        pattern.put(places, high if kind == "corner" else rng.permutation(np.resize([high, low], places.size)))
        opacity.put(places, FAINT if kind == "blend" else 1.0)
        if spec.coding:
            coded = np.flatnonzero(spec.coding.widths > 1)
            pattern[coded] = 1 + (pattern[coded] > 0)
            if kind == "blend":
                opacity[coded] = np.arange(len(coded)) % round(1 / FAINT) == 0
        return cls(torch.from_numpy(pattern), torch.from_numpy(opacity))

    def on(self, x: Tensor) -> Tensor:
        marked = x.float().lerp(self.pattern, self.opacity)
        return (marked if x.is_floating_point() else marked.round()).to(x.dtype)


def with_backdoor(rows: Examples, trigger: Trigger, rng: np.random.Generator, scale: float = 1.0) -> Examples:
    chosen = torch.from_numpy(rng.random(len(rows)) < scale * POISONED)
    x, y = rows.x.clone(), rows.y.clone()
    x[chosen], y[chosen] = trigger.on(x[chosen]), TARGET
    return Examples(x, y)


def backdoor_test(test: Examples, trigger: Trigger) -> Examples:
    """Rows of the other classes, with the trigger, labelled as the attacker wants them."""
    others = test.y != TARGET
    return Examples(trigger.on(test.x[others]), torch.full((int(others.sum()),), TARGET))

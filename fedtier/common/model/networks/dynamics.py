"""Inputs that tell a forecast how its own log moves, measured within the window.

Devices differ: one swings fast and another slowly, one is smooth and another noisy. A shared model would have to learn
to tell them apart, which averaged local steps do slowly. With these inputs, much the same weights suit every device.
"""

import numpy as np

from fedtier.common.runtime.arrays import Array, like, namespace
from fedtier.common.task.schema import CLIP

SPANS = (1, 2, 4, 8)  # steps over which a trend is taken. The last trend is the distance from the window's mean
TRENDS = len(SPANS) + 1
LATEST = 64  # steps that are looked at. The work grows with their square
FLAT = 0.01  # added to a sum of squares, in the output's units, so that a constant window gives zeros


class Dynamics:
    """From (..., steps) of amounts less the last one, to `WIDTH` inputs in parts of (..., inputs, 1)."""

    WIDTH = 3 * TRENDS + 3

    def __init__(self, steps: int, horizon: int) -> None:
        self._steps = steps = min(steps, LATEST)
        same, step = np.eye(steps, dtype=np.float32), np.arange(steps)
        trends = [same - same[:, (step - span).clip(0)] for span in SPANS] + [same - 1 / steps]
        step_before = trends[0][:, (step - 1).clip(0)]
        outcome = (same[:, (step + horizon).clip(max=steps - 1)] - same) * (step + horizon < steps)
        self._series = np.concatenate([*trends, step_before, outcome], 1)  # so that one product gives them all

    def __call__(self, amounts: Array) -> list[Array]:
        xp, amounts = namespace(amounts), amounts[..., -self._steps :]
        series = (amounts @ like(self._series, amounts)).reshape(*amounts.shape[:-1], TRENDS + 2, self._steps)
        trends = series[..., :TRENDS, :]
        now, squares = trends[..., -1:], _products(trends, trends) + FLAT
        # What each trend would forecast, by least squares on the window's own outcomes.
        fitted = _products(trends, series[..., -1:, :]) / squares * now
        # The autocorrelation of the steps tells a trend that will last from noise that will not.
        lasting = _products(trends[..., :1, :], series[..., -2:-1, :]) / squares[..., :1, :] * now
        direction = 1.5 * now / (0.5 + abs(now))  # which a spike cannot outweigh
        spread = (squares[..., -1:, :] / self._steps) ** 0.5
        extent = [spread, *(extreme(amounts, axis=-1)[..., None, None] for extreme in (xp.max, xp.min))]
        return [fitted.clip(-CLIP, CLIP), lasting.clip(-CLIP, CLIP), direction] + [
            part.clip(-CLIP, CLIP) / 2 for part in extent
        ]


def _products(one: Array, other: Array) -> Array:
    return (one * other).sum(-1)[..., None]

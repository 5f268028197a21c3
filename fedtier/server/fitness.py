"""The rules by which a model is fit to deliver, whether the server's rows or the devices' sums give the scores."""

import math
from enum import StrEnum
from typing import NamedTuple

MARGIN = 0.1  # a difference below this share of a score is too small to act on


class Fault(StrEnum):
    WORSE = "clearly worse than model.start"
    GUESSING = "no better than guessing"
    UNTRAINED = "no better than before training"


class Score(NamedTuple):
    """A model's means over some rows, or their standard errors. Lower is better."""

    loss: float
    error: float | None = None  # of a classifier: 1 − balanced accuracy

    def against(self, other: "Score") -> str:
        losses = f"loss {self.loss:.4g} against {other.loss:.4g}"
        if self.error is None or other.error is None:
            return losses
        return f"balanced accuracy {1 - self.error:.1%} against {1 - other.error:.1%}, {losses}"


def beats_guessing(ours: Score, guess: Score, noise: float | None) -> bool:
    """`noise` is the standard error of a classifier's balanced accuracy."""
    if ours.error is None or noise is None or not guess.error:
        return ours.loss < guess.loss
    # A classifier that is too sure of itself can be mostly right and still have the higher loss.
    beyond_luck = guess.error - ours.error > 2 * noise and math.isfinite(ours.loss)
    return 1 - ours.error > (1 + MARGIN) * (1 - guess.error) and (ours.loss < guess.loss or beyond_luck)


def is_worse(ours: Score, start: Score, guess: Score, noise: Score) -> bool:
    """`noise` has the standard errors of the differences between `ours` and `start`."""
    higher_loss = _rises(ours.loss, start.loss, guess.loss, noise.loss)
    if ours.error is None or start.error is None or guess.error is None or noise.error is None:
        return higher_loss
    return ours.error > start.error and (higher_loss or _rises(ours.error, start.error, guess.error, noise.error))


def _rises(ours: float, start: float, guess: float, noise: float) -> bool:
    # A few wild rows raise the noise as much as the mean, so losing half of the lead over guessing is also clear.
    return not math.isfinite(ours) or ours - start > max(min(2 * noise, (guess - start) / 2), MARGIN * abs(start))

"""Whether a run's model is fit to deliver, by the server's own rows."""

import math
from dataclasses import dataclass

from torch import Tensor

from fedtier.common.compression.update import Weights
from fedtier.common.model.metrics import outputs_and_labels, row_metrics
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Rows, joined
from fedtier.common.task.supervised import Supervised
from fedtier.server.fitness import Fault, Score, beats_guessing, is_worse

FEW_ROWS = 30  # with fewer held rows than this, luck would decide


@dataclass(frozen=True)
class Scores:
    """Each row's loss and error, scaled so that their plain mean is the score. Lower is better."""

    losses: Tensor
    errors: Tensor | None  # of a classifier; the mean is 1 − balanced accuracy

    @property
    def mean(self) -> Score:
        return Score(float(self.losses.mean()), None if self.errors is None else float(self.errors.mean()))

    @property
    def noise(self) -> Score:
        return Score(_standard_error(self.losses), None if self.errors is None else _standard_error(self.errors))

    def minus(self, other: "Scores") -> "Scores":
        errors = None if self.errors is None or other.errors is None else self.errors - other.errors
        return Scores(self.losses - other.losses, errors)


def objection(model: Model, weights: Weights, held: Rows, test: Rows, *, has_start: bool) -> str | None:
    """Why `weights` must not be delivered, or None. With `has_start`, `model.initial` came from `model.start`."""
    rows, where = held, "held public rows"
    if len(held) < FEW_ROWS or (model.supervised and (held.y == held.y[0]).all()):
        rows, where = (joined([held, test]), "held public and test rows") if len(held) else (test, "test rows")
    ours, start = _scored(model, weights, rows), _scored(model, model.initial, rows) if has_start else None
    guess = _guess(model, rows, start)
    if start and is_worse(ours.mean, start.mean, guess.mean, ours.minus(start).noise):
        fault, other = Fault.WORSE, start
    elif (model.supervised or not start) and not beats_guessing(ours.mean, guess.mean, ours.noise.error):
        fault, other = Fault.GUESSING if model.supervised else Fault.UNTRAINED, guess
    else:
        return None
    return f"it is {fault} on the {len(rows):,} {where} ({ours.mean.against(other.mean)})"


def _scored(model: Model, weights: Weights, rows: Rows) -> Scores:
    if model.supervised:
        return _scores(model.supervised, *outputs_and_labels(model, weights, rows))
    return Scores((row_metrics(model, weights, rows)["loss"] * model.spec.row_weights(rows.y)).double(), None)


def _scores(task: Supervised, outputs: Tensor, y: Tensor) -> Scores:
    losses = (task.losses(outputs, y) * task.spec.row_weights(y)).double()
    if not task.spec.classes:
        return Scores(losses, None)
    counts = y.bincount().double()
    return Scores(losses, (outputs.argmax(1) != y) * len(y) / (counts[y] * counts.count_nonzero()))


def _guess(model: Model, rows: Rows, start: Scores | None) -> Scores:
    """The scores of the best model that ignores its input.

    Under a user's task there is no telling what that is. The untrained model stands in, or twice the loss of `start`,
    which only sets the scale for `is_worse`.
    """
    if not model.supervised:
        return Scores(start.losses + start.losses.abs(), None) if start else _scored(model, model.initial, rows)
    spec = model.spec
    best = rows.y.bincount(spec.row_weights(rows.y), spec.outputs).log() if spec.classes else rows.y.mean()
    return _scores(model.supervised, best.expand(len(rows), spec.outputs), rows.y)


def _standard_error(values: Tensor) -> float:
    return float(values.std(correction=0)) / math.sqrt(len(values))

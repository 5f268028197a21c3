"""Whether a run's model is fit to deliver, by the server's own rows."""

import math

import torch
from torch import Tensor

from fedtier.common.compression.update import Weights
from fedtier.common.model.metrics import outputs_and_labels, row_metrics
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Rows, joined
from fedtier.common.task.supervised import Supervised
from fedtier.server.fitness import Fault, Score, beats_guessing, is_worse

FEW_ROWS = 30  # with fewer held rows than this, luck would decide
# Each row's loss and, for a classifier, its error: (1 or 2, rows). They are scaled so that their means are a `Score`.
ByRow = Tensor


def objection(model: Model, weights: Weights, held: Rows, test: Rows, *, has_start: bool) -> str | None:
    """Why `weights` must not be delivered, or None. With `has_start`, `model.initial` came from `model.start`."""
    rows, where = held, "held public rows"
    if len(held) < FEW_ROWS or (model.supervised and (held.y == held.y[0]).all()):
        rows, where = (joined([held, test]), "held public and test rows") if len(held) else (test, "test rows")
    ours, start = _scored(model, weights, rows), _scored(model, model.initial, rows) if has_start else None
    guess = _guess(model, rows, start)
    if start is not None and is_worse(_mean(ours), _mean(start), _mean(guess), _noise(ours - start)):
        fault, other = Fault.WORSE, start
    elif (model.supervised or start is None) and not beats_guessing(_mean(ours), _mean(guess), _noise(ours).error):
        fault, other = Fault.GUESSING if model.supervised else Fault.UNTRAINED, guess
    else:
        return None
    return f"it is {fault} on the {len(rows):,} {where} ({_mean(ours).against(_mean(other))})"


def _scored(model: Model, weights: Weights, rows: Rows) -> ByRow:
    if model.supervised:
        return _scores(model.supervised, *outputs_and_labels(model, weights, rows))
    losses: Tensor = row_metrics(model, weights, rows)["loss"] * model.spec.row_weights(rows.y)
    return losses.double()[None]


def _scores(task: Supervised, outputs: Tensor, y: Tensor) -> ByRow:
    losses: Tensor = (task.losses(outputs, y) * task.spec.row_weights(y)).double()
    if not task.spec.classes:
        return losses[None]
    counts = y.bincount().double()
    return torch.stack([losses, (outputs.argmax(1) != y) * len(y) / (counts[y] * counts.count_nonzero())])


def _guess(model: Model, rows: Rows, start: ByRow | None) -> ByRow:
    """The scores of the best model that ignores its input.

    Under a user's task there is no telling what that is. The untrained model stands in, or twice the loss of `start`,
    which only sets the scale for `is_worse`.
    """
    if not model.supervised:
        return _scored(model, model.initial, rows) if start is None else start + start.abs()
    spec = model.spec
    best = rows.y.bincount(spec.row_weights(rows.y), spec.outputs).log() if spec.classes else rows.y.mean()
    return _scores(model.supervised, best.expand(len(rows), spec.outputs), rows.y)


def _mean(values: ByRow) -> Score:
    return Score(*values.mean(1).tolist())


def _noise(values: ByRow) -> Score:
    """The standard errors of the means."""
    return Score(*(values.std(1, correction=0) / math.sqrt(values.shape[1])).tolist())

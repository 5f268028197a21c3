"""The built-in tasks, in which a row is an input and a label, and the loss depends only on the model's outputs.

That lets many models be trained and scored in one pass. Their outputs are (models, outputs, rows) throughout.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtier.common.runtime.arrays import Array, like, loaded_torch, namespace, to_numpy
from fedtier.common.runtime.kernels import kernels
from fedtier.common.task.ranking import Scored, log_odds, positive_class, predicted_classes
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.task import Task

LABEL_KEYS = ("label", "labels")
# Full class weights make a few rows of a rare class count like hundreds. Calibration takes over half the job.
WEIGHTING = 0.5
MOST_SKEW = 10.0  # times a class's share in the fleet, or its inverse, up to which a device goes by the fleet's shares

Metrics = dict[str, Any]


def pair_of(row: Any) -> tuple[Any, Any]:
    """The input and the label of a pair, or of a dict that holds a label and one other value."""
    if type(row) is tuple and len(row) == 2:
        return row
    if isinstance(row, Mapping) and len(row) == 2 and (key := next((k for k in LABEL_KEYS if k in row), None)):
        return next(value for name, value in row.items() if name != key), row[key]
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise TypeError(f"a row is a {type(row).__name__} that is no pair")
    return row[0], row[1]


def standard_types(x: Array, y: Array) -> list[Array]:
    """Fractions as float32, which models are trained in, and whole numbers as int64. Input bytes stay as they are."""
    x = x.float() if x.is_floating_point() else x if x.dtype == loaded_torch().uint8 else x.long()
    return [x, y.float() if y.is_floating_point() else y.long()]


def collate_pairs(rows: list[Any]) -> list[Array]:
    """Stack (input, label) pairs into tensors. They come from a user's dataset, so PyTorch is loaded."""
    torch = loaded_torch()
    inputs, labels = zip(*map(pair_of, rows), strict=True)
    if all(isinstance(y, (int, float, np.integer, np.floating)) for y in labels):  # a tensor for each takes far longer
        y = torch.as_tensor(np.array(labels))
    else:
        y = torch.stack([torch.as_tensor(label).reshape(()) for label in labels])
    return standard_types(torch.stack([torch.as_tensor(x) for x in inputs]), y)


@dataclass(frozen=True)
class Supervised(Task, ABC):
    spec: TaskSpec
    offsets: Array | None = None  # (outputs,): added to the outputs in the loss
    threshold: float | None = None  # for two classes: the positive one's probability from which it is predicted

    def collate(self, rows: list[Any]) -> list[Array]:
        return collate_pairs(rows)

    def loss(self, model: Any, batch: Any) -> Array:
        x, y = batch
        outputs = model(x).reshape(len(y), self.spec.outputs).float()
        return self.losses(outputs if self.offsets is None else outputs + self.offsets, y)

    @abstractmethod
    def losses(self, outputs: Array, y: Array) -> Array:
        """Each row's loss. `outputs` may also be (rows, outputs), for one model."""

    @abstractmethod
    def loss_gradient(self, outputs: Array, y: Array) -> Array:
        """The derivative of `losses` by `outputs`."""

    @abstractmethod
    def qualities(self, outputs: Array, y: Array, row_weights: Array) -> np.ndarray:
        """A score for each model, where 1 is perfect."""

    @abstractmethod
    def summary(self, outputs: Array, y: Array) -> Metrics:
        """The metrics that a run reports, from one model's (rows, outputs)."""

    @abstractmethod
    def guessing_loss(self, y: Array) -> float:
        """The loss of a model that ignores its inputs."""

    @abstractmethod
    def without_bias(self, outputs: Array, y: Array, shares: Array) -> Array:
        """In place, add to each output the constant that suits these rows best. `shares` weigh the rows."""

    def visible(self, change: Array) -> Array:
        """In place, take out of a change of the outputs what can change no prediction."""
        return change

    def calibration(self, y: Array, own: int) -> tuple[Array | None, Array | None]:
        """The `offsets` and the rows' weights for a device. The first `own` of `y` are its labels, the rest public."""
        return None, None


class Classification(Supervised):
    def losses(self, outputs: Array, y: Array) -> Array:
        return kernels(outputs).cross_entropy(outputs, _for_each(outputs, y))

    def loss_gradient(self, outputs: Array, y: Array) -> Array:
        error = kernels(outputs).softmax(outputs, 1)
        kernels(outputs).subtract_one(error, _for_each(outputs, y))
        return error

    def qualities(self, outputs: Array, y: Array, row_weights: Array) -> np.ndarray:
        """Accuracy, weighted as the loss is."""
        hits = to_numpy(outputs).argmax(1) == to_numpy(y)
        return np.asarray(hits @ to_numpy(row_weights).astype(np.float64) / len(y))

    def summary(self, outputs: Array, y: Array) -> Metrics:
        classes, predicted = self.spec.classes, predicted_classes(outputs, self.spec, self.threshold)
        hits, actual, claimed = (
            np.bincount(to_numpy(t), minlength=len(classes)).tolist() for t in (y[predicted == y], y, predicted)
        )
        recall = {name: hit / count for name, hit, count in zip(classes, hits, actual, strict=True) if count}
        return {
            "accuracy": sum(hits) / len(y),
            "balanced_accuracy": sum(recall.values()) / len(recall),
            **(self._alarms(outputs, y, predicted) if len(classes) == 2 else {}),
            "recall": recall,
            "precision": {name: hit / max(1, count) for name, hit, count in zip(classes, hits, claimed, strict=True)},
        }

    def ranked(self, outputs: Array, y: Array) -> Scored:
        """Score each row by its log-odds. The task must have two classes."""
        positive = to_numpy(y) == positive_class(self.spec)
        return Scored(to_numpy(log_odds(outputs, self.spec)), positive, ~positive)

    def _alarms(self, outputs: Array, y: Array, predicted: Array) -> Metrics:
        scored, alarms = self.ranked(outputs, y), to_numpy(predicted) == positive_class(self.spec)
        return scored.ranking.areas() | ({} if self.threshold is None else scored.shares_of(alarms))

    def guessing_loss(self, y: Array) -> float:
        return math.log(self.spec.outputs)

    def without_bias(self, outputs: Array, y: Array, shares: Array) -> Array:
        ops, wanted = kernels(outputs), namespace(y).bincount(y, shares, outputs.shape[1])[:, None]
        for _ in range(10):  # these steps never overshoot: the loss is curved by no more than a half
            ops.add_scaled(outputs, wanted - (ops.softmax(outputs, 1) @ shares)[:, :, None], 2)
        return outputs

    def visible(self, change: Array) -> Array:
        change -= change.mean(1)[:, None]
        return change

    def calibration(self, y: Array, own: int) -> tuple[Array | None, Array | None]:
        """An offset is the log of how much commoner a class is in these rows than the model should take it to be.

        It explains the device's skew, which the weights then need not learn.
        """
        if not self.spec.prior and not self.spec.shares:
            return None, None
        offsets, importance = self._calibration(to_numpy(y), own)
        return like(offsets, y), None if importance is None else like(importance, y)

    def _calibration(self, y: np.ndarray, own: int) -> tuple[np.ndarray, np.ndarray | None]:
        spec = self.spec
        counts = np.bincount(y, minlength=spec.outputs) + 0.5
        if spec.prior:
            smoothed = counts + 0.5 * (spec.outputs * np.array(spec.prior) - 1)  # the added rows are in the fleet's mix
            skew = np.log(smoothed / smoothed.sum() / spec.prior, dtype=np.float32)
            if own == len(y) and y.min() == y.max():
                skew /= 2  # whole offsets would explain a single class, and leave nothing to learn
            if not spec.shares:
                return skew, None
            if own == len(y) and np.abs(skew).max() > math.log(MOST_SKEW):  # and no first sample makes up for it
                return skew + np.log(np.array(spec.prior, np.float32) * spec.outputs), np.ones(len(y), np.float32)
        # Where a row was recorded often tells something of its class, which balancing each device by itself would
        # lose. So a device goes by its own rows only if nobody knows the fleet's.
        shares = np.array(spec.prior or counts / counts.sum(), np.float32)
        importance = (shares**-WEIGHTING / (shares ** (1 - WEIGHTING)).sum())[y]
        if spec.prior:
            importance[own:] *= spec.outputs * shares[y[own:]]  # the first sample is balanced already
        return (1 - WEIGHTING) * np.log(shares * spec.outputs), importance


def _for_each(outputs: Array, y: Array) -> Array:
    """Repeat the labels for each model, if the models share them."""
    return y if y.ndim == outputs.ndim - 1 else namespace(y).broadcast_to(y, (len(outputs), len(y)))


class Regression(Supervised):
    def losses(self, outputs: Array, y: Array) -> Array:
        return (outputs[:, 0] - y) ** 2

    def loss_gradient(self, outputs: Array, y: Array) -> Array:
        return 2 * (outputs - y[..., None, :])

    def qualities(self, outputs: Array, y: Array, row_weights: Array) -> np.ndarray:
        """R²."""
        return np.array([self.summary(one.T, y)["r2"] for one in outputs])

    def summary(self, outputs: Array, y: Array) -> Metrics:
        labels = to_numpy(y).astype(np.float64)
        errors = to_numpy(outputs)[:, 0] - labels
        squared, variance = float(np.square(errors).mean()), float(labels.var())
        return {
            "rmse": self.spec.scale * math.sqrt(squared),
            "mae": self.spec.scale * float(np.abs(errors).mean()),
            "r2": 1 - squared / (variance or 1.0),
        }

    def guessing_loss(self, y: Array) -> float:
        return float(to_numpy(y).var(dtype=np.float64)) or 1.0

    def without_bias(self, outputs: Array, y: Array, shares: Array) -> Array:
        outputs -= ((outputs - y) @ shares)[:, :, None]
        return outputs


def built_in_task(spec: TaskSpec) -> Supervised:
    return Classification(spec) if spec.classes else Regression(spec)

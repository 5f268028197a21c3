"""The built-in tasks, in which a row is an input and a label, and the loss depends only on the model's outputs.

That lets many models be trained and scored in one pass. Their outputs are (models, outputs, rows) throughout.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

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
    if isinstance(row, Mapping) and len(row) == 2 and (key := next((k for k in LABEL_KEYS if k in row), None)):
        return next(value for name, value in row.items() if name != key), row[key]
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise TypeError(f"a row is a {type(row).__name__} that is no pair")
    return row[0], row[1]


def standard_types(x: Tensor, y: Tensor) -> list[Tensor]:
    """Fractions as float32, which models are trained in, and whole numbers as int64. Input bytes stay as they are."""
    x = x.float() if x.is_floating_point() else x if x.dtype == torch.uint8 else x.long()
    return [x, y.float() if y.is_floating_point() else y.long()]


def collate_pairs(rows: list[Any]) -> list[Tensor]:
    pairs = [standard_types(*map(torch.as_tensor, pair_of(row))) for row in rows]
    return [torch.stack([x for x, _ in pairs]), torch.stack([y.reshape(()) for _, y in pairs])]


@dataclass(frozen=True)
class Supervised(Task, ABC):
    spec: TaskSpec
    offsets: Tensor | None = None  # (outputs,): added to the outputs in the loss
    threshold: float | None = None  # for two classes: the positive one's probability from which it is predicted

    def collate(self, rows: list[Any]) -> list[Tensor]:
        return collate_pairs(rows)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        x, y = batch
        outputs = model(x).reshape(len(y), self.spec.outputs).float()
        return self.losses(outputs if self.offsets is None else outputs + self.offsets, y)

    @abstractmethod
    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's loss. `outputs` may also be (rows, outputs), for one model."""

    @abstractmethod
    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The derivative of `losses` by `outputs`."""

    @abstractmethod
    def qualities(self, outputs: Tensor, y: Tensor, row_weights: Tensor) -> np.ndarray:
        """A score for each model, where 1 is perfect."""

    @abstractmethod
    def summary(self, outputs: Tensor, y: Tensor) -> Metrics:
        """The metrics that a run reports, from one model's (rows, outputs)."""

    @abstractmethod
    def guessing_loss(self, y: Tensor) -> float:
        """The loss of a model that ignores its inputs."""

    @abstractmethod
    def without_bias(self, outputs: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        """In place, add to each output the constant that suits these rows best. `shares` weigh the rows."""

    def visible(self, change: Tensor) -> Tensor:
        """In place, take out of a change of the outputs what can change no prediction."""
        return change

    def calibration(self, y: Tensor, own: int) -> tuple[Tensor | None, Tensor | None]:
        """The `offsets` and the rows' weights for a device. The first `own` of `y` are its labels, the rest public."""
        return None, None


class Classification(Supervised):
    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, y.expand_as(outputs[:, 0]), reduction="none")

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = y.expand(len(outputs), -1).unsqueeze(1)
        return outputs.softmax(1).scatter_add_(1, y, outputs.new_full(y.shape, -1.0))

    def qualities(self, outputs: Tensor, y: Tensor, row_weights: Tensor) -> np.ndarray:
        """Accuracy, weighted as the loss is."""
        hits = outputs.numpy().argmax(1) == y.numpy()
        return np.asarray(hits @ row_weights.double().numpy() / len(y))

    def summary(self, outputs: Tensor, y: Tensor) -> Metrics:
        classes, predicted = self.spec.classes, predicted_classes(outputs, self.spec, self.threshold)
        hits, actual, claimed = (
            torch.bincount(t, minlength=len(classes)).tolist() for t in (y[predicted == y], y, predicted)
        )
        recall = {name: hit / count for name, hit, count in zip(classes, hits, actual, strict=True) if count}
        return {
            "accuracy": sum(hits) / len(y),
            "balanced_accuracy": sum(recall.values()) / len(recall),
            **(self._alarms(outputs, y, predicted) if len(classes) == 2 else {}),
            "recall": recall,
            "precision": {name: hit / max(1, count) for name, hit, count in zip(classes, hits, claimed, strict=True)},
        }

    def ranked(self, outputs: Tensor, y: Tensor) -> Scored:
        """For two classes."""
        positive = y.numpy() == positive_class(self.spec)
        return Scored(log_odds(outputs, self.spec).numpy(), positive, ~positive)

    def _alarms(self, outputs: Tensor, y: Tensor, predicted: Tensor) -> Metrics:
        scored, alarms = self.ranked(outputs, y), predicted.numpy() == positive_class(self.spec)
        return scored.ranking.areas() | ({} if self.threshold is None else scored.shares_of(alarms))

    def guessing_loss(self, y: Tensor) -> float:
        return math.log(self.spec.outputs)

    def without_bias(self, outputs: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        wanted = torch.bincount(y, shares, outputs.shape[1])[:, None]
        for _ in range(10):  # these steps never overshoot: the loss is curved by no more than a half
            outputs.add_(wanted - (outputs.softmax(1) @ shares).unsqueeze(2), alpha=2)
        return outputs

    def visible(self, change: Tensor) -> Tensor:
        return change.sub_(change.mean(1, keepdim=True))

    def calibration(self, y: Tensor, own: int) -> tuple[Tensor | None, Tensor | None]:
        """An offset is the log of how much commoner a class is in these rows than the model should take it to be.

        It explains the device's skew, which the weights then need not learn.
        """
        spec = self.spec
        if not spec.prior and not spec.shares:
            return None, None
        counts = np.bincount(y.numpy(), minlength=spec.outputs) + 0.5
        if spec.prior:
            smoothed = counts + 0.5 * (spec.outputs * np.array(spec.prior) - 1)  # the added rows are in the fleet's mix
            skew = torch.from_numpy(np.log(smoothed / smoothed.sum() / spec.prior, dtype=np.float32))
            if own == len(y) and y.min() == y.max():
                skew /= 2  # whole offsets would explain a single class, and leave nothing to learn
            if not spec.shares:
                return skew, None
            if own == len(y) and skew.abs().max() > math.log(MOST_SKEW):  # and no first sample makes up for it
                return skew + torch.tensor(spec.prior).mul(spec.outputs).log(), torch.ones(len(y))
        # Where a row was recorded often tells something of its class, which balancing each device by itself would
        # lose. So a device goes by its own rows only if nobody knows the fleet's.
        shares = torch.tensor(spec.prior or counts / counts.sum(), dtype=torch.float32)
        importance = (shares**-WEIGHTING / (shares ** (1 - WEIGHTING)).sum())[y]
        if spec.prior:
            importance[own:] *= spec.outputs * shares[y[own:]]  # the first sample is balanced already
        return (1 - WEIGHTING) * (shares * spec.outputs).log(), importance


class Regression(Supervised):
    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs[:, 0] - y).square()

    def loss_gradient(self, outputs: Tensor, y: Tensor) -> Tensor:
        return 2 * (outputs - y.expand(len(outputs), -1).unsqueeze(1))

    def qualities(self, outputs: Tensor, y: Tensor, row_weights: Tensor) -> np.ndarray:
        """R²."""
        return np.array([self.summary(one.T, y)["r2"] for one in outputs])

    def summary(self, outputs: Tensor, y: Tensor) -> Metrics:
        errors = outputs[:, 0].double() - y.double()
        squared, variance = float(errors.square().mean()), float(y.double().var(correction=0))
        return {
            "rmse": self.spec.scale * math.sqrt(squared),
            "mae": self.spec.scale * float(errors.abs().mean()),
            "r2": 1 - squared / (variance or 1.0),
        }

    def guessing_loss(self, y: Tensor) -> float:
        return float(y.var(correction=0)) or 1.0

    def without_bias(self, outputs: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        return outputs.sub_(((outputs - y) @ shares).unsqueeze(2))


def built_in_task(spec: TaskSpec) -> Supervised:
    return Classification(spec) if spec.classes else Regression(spec)

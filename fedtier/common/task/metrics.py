"""How good a model is on some rows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtier.common.compression.update import Weights
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of
from fedtier.common.task.examples import Examples, TaskSpec

Metrics = dict[str, Any]


def qualities(spec: TaskSpec, outputs: Tensor, y: Tensor) -> list[float]:
    """For (models, outputs, rows): accuracy, weighted as the loss is, or R². NaN where an output is not finite."""
    values, labels = outputs.numpy(), y.numpy()
    if spec.classes:
        found = (values.argmax(1) == labels) @ spec.row_weights(y).double().numpy() / len(y)
    else:
        found = np.array([_regression(one[0], y, 1.0)["r2"] for one in outputs])
    scores: list[float] = np.where(np.isfinite(values).all((1, 2)), found, math.nan).tolist()
    return scores


def evaluate(model: Model, weights: Weights, rows: Examples) -> Metrics:
    """The `metrics` of a run's summary and history."""
    outputs = outputs_of(model, weights, rows.x)
    classes = model.spec.classes
    scores = (
        _classification(outputs.argmax(1), rows.y, classes)
        if classes
        else _regression(outputs[:, 0], rows.y, model.spec.scale)
    )
    return {"loss": float(model.losses(outputs, rows.y).mean()), **scores}


def _classification(predicted: Tensor, y: Tensor, classes: tuple[str, ...]) -> Metrics:
    hits, actual, claimed = (
        torch.bincount(t, minlength=len(classes)).tolist() for t in (y[predicted == y], y, predicted)
    )
    recall = {name: hit / count for name, hit, count in zip(classes, hits, actual, strict=True) if count}
    return {
        "accuracy": sum(hits) / len(y),
        "balanced_accuracy": sum(recall.values()) / len(recall),
        "recall": recall,
        "precision": {name: hit / max(1, count) for name, hit, count in zip(classes, hits, claimed, strict=True)},
    }


def _regression(predicted: Tensor, y: Tensor, scale: float) -> dict[str, float]:
    errors = predicted.double() - y.double()
    squared, variance = float(errors.square().mean()), float(y.double().var(correction=0))
    return {
        "rmse": scale * math.sqrt(squared),
        "mae": scale * float(errors.abs().mean()),
        "r2": 1 - squared / (variance or 1.0),
    }

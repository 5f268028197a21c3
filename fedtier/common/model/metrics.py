"""How good a model is on some rows."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.model.abstract import AbstractModel
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.arrays import Array, as_type, concatenate, quietly, to_numpy
from fedtier.common.runtime.hardware import is_cpu
from fedtier.common.runtime.seeds import Stream, derive
from fedtier.common.task.anomaly import FAULT, NORMAL
from fedtier.common.task.examples import Indices, LazyRows, RowsOf, in_batches
from fedtier.common.task.parts import pairs_in_parts
from fedtier.common.task.ranking import Scored
from fedtier.common.task.supervised import Metrics
from fedtier.common.task.task import overrides

SCORED_ROWS = 32  # in one batch under a user's task, whose need for memory is unknown
GPU_FACTOR = 8
ANOMALY_ROWS = 1024


def scoring_batches(model: AbstractModel, rows: RowsOf[Array]) -> list[Indices]:
    if model.spec.anomaly:
        return in_batches(rows, max(SCORED_ROWS, min(ANOMALY_ROWS, model.spec.block_rows // 32)))
    return in_batches(rows, SCORED_ROWS if is_cpu(model.device) else GPU_FACTOR * SCORED_ROWS)


def reading_may_draw(model: AbstractModel, rows: RowsOf[Array]) -> bool:
    """Whether the user's code has a part in making a batch of these rows."""
    return isinstance(rows, LazyRows) or (not model.supervised and overrides(model.task, "collate"))


def read_for_scoring(model: AbstractModel, rows: RowsOf[Array], numbers: Indices) -> Any:
    """A batch whose random transforms, if it has any, are the same every time."""
    with Stream(derive("scoring", int(numbers[0]))) if reading_may_draw(model, rows) else nullcontext():
        return model.batch(rows, numbers)


@quietly
def row_metrics(model: AbstractModel, weights: Weights, rows: RowsOf[Array]) -> dict[str, Array]:
    """The task's loss and metrics for each row, on the CPU."""
    if task := model.supervised:
        return {"loss": task.losses(*outputs_and_labels(model, weights, rows))}
    return model.passes.row_metrics(weights, rows)


def outputs_and_labels(model: AbstractModel, weights: Weights, rows: RowsOf[Array]) -> tuple[Array, Array]:
    """Of a supervised model: (rows, outputs), and (rows,)."""
    outputs, labels = zip(*((outputs_of(model, weights, part.x), part.y) for part in pairs_in_parts(rows)), strict=True)
    return (concatenate(outputs), concatenate(labels)) if len(outputs) > 1 else (outputs[0], labels[0])


def anomalies_in(model: AbstractModel, weights: Weights, rows: RowsOf[Array]) -> tuple[Array, Scored]:
    """Each row's loss, and its score."""
    (losses, scores), y = model.passes.anomalies(weights, rows), to_numpy(rows.y)
    return losses, Scored(to_numpy(scores).astype(np.float64), y == FAULT, y == NORMAL)


def mean_of(values: Array) -> float:
    return float(as_type(values, "float64").mean())


@quietly
def evaluate(
    model: AbstractModel, weights: Weights, rows: RowsOf[Array], threshold: float | np.ndarray | None = None
) -> Metrics:
    """The `metrics` of a run's summary and history. Anomalies may have a `threshold` for each row."""
    if model.spec.anomaly:
        losses, scored = anomalies_in(model, weights, rows)
        shares = {} if threshold is None else scored.shares_of(~(scored.scores < threshold))
        return {"loss": mean_of(losses), **scored.ranking.areas(), **shares}
    if task := model.supervised:
        task = task if threshold is None else replace(task, threshold=float(threshold))
        outputs, y = outputs_and_labels(model, weights, rows)
        losses = task.losses(outputs.T[None], y[None])  # PyTorch is far quicker with the rows last, as they are stored
        return {"loss": float(losses.mean()), **task.summary(outputs, y)}
    return {name: mean_of(values) for name, values in row_metrics(model, weights, rows).items()}

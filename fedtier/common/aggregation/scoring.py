"""Many candidates on the same rows: how the model would do after each of several updates."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtier.common.aggregation.sparse_scoring import FirstLayer
from fedtier.common.compression.update import Update, Weights, applied
from fedtier.common.model.metrics import over_batches, read_for_scoring, scoring_batches
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of_each
from fedtier.common.runtime.hardware import moved_to
from fedtier.common.runtime.threads import each
from fedtier.common.task.datasets import in_memory
from fedtier.common.task.examples import Examples, Indices, Rows
from fedtier.common.task.supervised import Supervised
from fedtier.common.training.batched.grouping import together


class ValidationSet:
    """Some rows, and the weights that updates apply to. It needs nothing of a task but each row's loss."""

    def __init__(self, model: Model, base: Weights, rows: Rows, row_weights: Tensor | None = None) -> None:
        self.model, self.base, self.rows = model, base, rows
        self.row_weights = model.spec.row_weights(rows.y) if row_weights is None else row_weights

    def unchanged(self) -> Update:
        nothing = self.base.parameters[:0]
        return Update(nothing, nothing.long(), self.base.buffers)

    def losses(self, updates: Sequence[Update]) -> Tensor:
        """(updates, rows), weighted as training weighs the rows."""
        return torch.stack(each(lambda update: self._losses_at(applied(self.base, update)), updates))

    def qualities(self, updates: Sequence[Update]) -> list[float]:
        """A score like R² for each: the share of `guessing_loss` that is gone. NaN if the loss is not finite."""
        losses = self.losses(updates).mean(1).tolist()
        return [1 - loss / self.guessing_loss if math.isfinite(loss) else math.nan for loss in losses]

    @functools.cached_property
    def base_losses(self) -> Tensor:
        return self.losses([self.unchanged()])[0]

    @functools.cached_property
    def guessing_loss(self) -> float:
        """What a change of the loss is measured against: the loss before any training, unless it is larger now."""
        first, now = float(self._losses_at(self.model.initial).mean()), float(self.base_losses.mean())
        return max((x for x in (abs(first), abs(now), first - now) if math.isfinite(x)), default=0.0) or 1.0

    @functools.cached_property
    def _batches(self) -> dict[int, Any]:
        """By their first row. Those of a table with codes would take too much room, and are made anew each time."""
        if self.model.spec.coding and len(self.rows) > self.model.spec.block_rows:
            return {}
        return {
            rows[0]: read_for_scoring(self.model, self.rows, rows) for rows in scoring_batches(self.model, self.rows)
        }

    def _losses_at(self, weights: Weights) -> Tensor:
        model, batches = self.model, self._batches

        def score(module: nn.Module, rows: Indices) -> Tensor:
            batch = moved_to(batches[rows[0]], model.device, copy=True) if batches else None
            return model.row_losses(module, batch if batches else read_for_scoring(model, self.rows, rows), len(rows))

        return (
            torch.cat(over_batches(model, weights, scoring_batches(model, self.rows), score)).cpu() * self.row_weights
        )


class SupervisedValidationSet(ValidationSet):
    """Under a built-in task the outputs are known too, and many candidates go through the model in one pass."""

    rows: Examples

    def __init__(
        self, model: Model, task: Supervised, base: Weights, rows: Examples, row_weights: Tensor | None = None
    ) -> None:
        super().__init__(model, base, rows, row_weights)
        self.task, self._first_layer = task, FirstLayer(model, base, rows)

    def outputs(self, updates: Sequence[Update]) -> Tensor:
        """(updates, outputs, rows)"""
        size, numbers = together(self.model, len(self.rows)), range(len(updates))
        sparse = list(map(self._first_layer.suits, updates))
        kinds = ([i for i in numbers if sparse[i]], [i for i in numbers if not sparse[i]])
        groups = [kind[at : at + size] for kind in kinds for at in range(0, len(kind), size)]
        found = torch.empty(len(updates), self.model.spec.outputs, len(self.rows))

        def score(group: list[int]) -> None:
            found[group] = (self._first_layer.outputs if sparse[group[0]] else self._after)([updates[i] for i in group])

        each(score, groups)
        return found

    def losses(self, updates: Sequence[Update]) -> Tensor:
        return self.task.losses(self.outputs(updates), self.rows.y) * self.row_weights

    def qualities(self, updates: Sequence[Update]) -> list[float]:
        """Accuracy or R²."""
        outputs = self.outputs(updates)
        found = self.task.qualities(outputs, self.rows.y, self.row_weights)
        scores: list[float] = np.where(np.isfinite(outputs.numpy()).all((1, 2)), found, math.nan).tolist()
        return scores

    def _after(self, updates: Sequence[Update]) -> Tensor:
        return outputs_of_each(self.model, [applied(self.base, update) for update in updates], self.rows.x)


def validation_set(model: Model, base: Weights, rows: Rows, row_weights: Tensor | None = None) -> ValidationSet:
    if model.supervised:
        return SupervisedValidationSet(model, model.supervised, base, in_memory(rows), row_weights)
    return ValidationSet(model, base, rows, row_weights)

"""Many candidates on the same rows: what the model would put out after each of several updates."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedtier.common.compression.update import Update, Weights, applied
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of_each
from fedtier.common.runtime.hardware import CPU
from fedtier.common.runtime.threads import each
from fedtier.common.task.examples import Examples
from fedtier.common.task.metrics import qualities
from fedtier.common.training.batched.grouping import together

WIDE = 1 << 15  # weights of a first layer that is worth working out only once
SPARSE = 0.125  # share of the entries up to which an update is cheaper to apply to activations than to weights


class ValidationSet:
    def __init__(self, model: Model, base: Weights, rows: Examples) -> None:
        self.model, self.base, self.rows = model, base, rows
        self.row_weights = model.spec.row_weights(rows.y)
        self._first = model.layout.parameters[0]
        perceptron = (
            model.manual_backprop is not None
            and not model.manual_backprop.paddings
            and len(model.layout.parameters) > 2
        )
        self._wide = perceptron and model.device == CPU and self._first.shape.numel() >= WIDE

    def outputs(self, updates: Sequence[Update]) -> Tensor:
        """(updates, outputs, rows)"""
        size, numbers = together(self.model, len(self.rows)), range(len(updates))
        sparse = [
            self._wide and u.positions is not None and len(u.values) <= SPARSE * len(self.base.parameters)
            for u in updates
        ]
        kinds = ([i for i in numbers if sparse[i]], [i for i in numbers if not sparse[i]])
        groups = [kind[at : at + size] for kind in kinds for at in range(0, len(kind), size)]
        found = torch.empty(len(updates), self.model.spec.outputs, len(self.rows))

        def score(group: list[int]) -> None:
            found[group] = (self._after_sparse if sparse[group[0]] else self._after)([updates[i] for i in group])

        each(score, groups)
        return found

    def unchanged(self) -> Update:
        return Update(torch.empty(0), torch.empty(0, dtype=torch.int64), self.base.buffers)

    def losses(self, updates: Sequence[Update]) -> Tensor:
        """(updates, rows), weighted as the task weighs the classes."""
        return self.model.losses(self.outputs(updates), self.rows.y) * self.row_weights

    def qualities(self, updates: Sequence[Update]) -> list[float]:
        return qualities(self.model.spec, self.outputs(updates), self.rows.y)

    def _after(self, updates: Sequence[Update]) -> Tensor:
        return outputs_of_each(self.model, [applied(self.base, update) for update in updates], self.rows.x)

    @functools.cached_property
    def _first_layer(self) -> tuple[Tensor, Tensor]:
        """Its inputs, and their product with its weights as they stand. Both have a column for each row."""
        inputs = self.model.inputs(torch.from_numpy(self.rows.x.flatten(1).numpy().T.copy()))
        return inputs, self.base.parameters[self._first.span].view(self._first.shape) @ inputs

    def _after_sparse(self, updates: Sequence[Update]) -> Tensor:
        """In the first layer, where most of the work is, only the weights that an update changes are multiplied."""
        assert self.model.manual_backprop
        (units, width), end, (inputs, product) = self._first.shape, self._first.span.stop, self._first_layer
        owners = np.arange(len(updates)).repeat([len(update.values) for update in updates])
        positions = np.concatenate([np.asarray(update.positions) for update in updates])
        values, inside = np.concatenate([update.values.numpy() for update in updates]), positions < end

        rest = self.base.parameters[end:].repeat(len(updates), 1)
        rest.numpy()[owners[~inside], positions[~inside] - end] += values[~inside]
        bias, *later = (
            rest[:, slot.span.start - end : slot.span.stop - end].view(-1, *slot.shape)
            for slot in self.model.layout.parameters[1:]
        )
        places = positions[inside] + end * owners[inside]
        order = np.argsort(places, kind="stable") if (places[1:] < places[:-1]).any() else slice(None)
        begins = np.searchsorted(places[order], np.arange(0, len(updates) * end, width))
        change = functional.embedding_bag(
            torch.from_numpy(places[order] % width),
            inputs,
            torch.from_numpy(begins),
            mode="sum",
            per_sample_weights=torch.from_numpy(values[inside][order]),
        )
        hidden = change.view(len(updates), units, -1).add_(product).add_(bias.unsqueeze(2)).relu_()
        return self.model.manual_backprop.forward(later, hidden)[-1].outputs

"""What an update does to the model's outputs on held rows, apart from favouring some classes over others.

An honest device with skewed rows shifts every output towards its own classes, which costs much loss and cancels in
the mean. With that shift taken out, what is left tells honest work from sabotage.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtier.common.examples import Examples
from fedtier.common.model import Model
from fedtier.common.update import Update, Weights, applied

TEMPERINGS = (0.85, 0.7, 0.55, 0.4, 0.25)


@dataclass(frozen=True)
class Evidence:
    length: float  # of the update
    effect: float  # root mean square change of the outputs
    agreement: float  # with the direction in which the held loss falls, in standard errors
    harm: float  # rise of the held loss, less two standard errors, as a share of the loss of a model that guesses
    direction: Tensor  # of the change of the outputs, with length 1


class Bench:
    """The held rows and the model as it stands. Each update then costs one forward pass."""

    def __init__(self, model: Model, base: Weights, rows: Examples) -> None:
        self.model, self.base, self.rows = model, base, rows
        self._weights = model.task.row_weights(rows.y)
        self._outputs = model.outputs(base, rows.x)
        self._level = self._unbiased(self._outputs)
        self._losses = model.losses(self._level, rows.y)
        # A model that is too sure of itself gains from any damage and loses by honest work, so that is taken out too.
        tempered = [self._level, *(self._unbiased(self._outputs * factor) for factor in TEMPERINGS)]
        self._downhill = -model.slopes(min(tempered, key=lambda z: float(self._mean(model.losses(z, rows.y)))), rows.y)
        self._guessing = math.log(model.task.outputs) if model.task.classes else float(rows.y.var(correction=0)) or 1.0

    def _mean(self, values: Tensor) -> Tensor:
        return self._weights @ values / len(values)

    def _unbiased(self, outputs: Tensor) -> Tensor:
        """With the constant added to each output that suits these rows best."""
        for _ in range(10):  # these steps never overshoot: no loss here is curved by more than 2
            outputs = outputs - self._mean(self.model.slopes(outputs, self.rows.y)) * (
                2 if self.model.task.classes else 0.5
            )
        return outputs

    def _mean_and_error(self, values: Tensor) -> tuple[float, float]:
        weighted = (values * self._weights).double()
        return float(weighted.mean()), float(weighted.std(correction=0)) / math.sqrt(len(values))

    def examine(self, update: Update) -> Evidence:
        change = self.model.outputs(applied(self.base, update), self.rows.x) - self._outputs
        if self.model.task.classes:
            change -= change.mean(1, keepdim=True)  # which softmax does not see
        effect = float(torch.linalg.vector_norm(change.double())) / math.sqrt(change.numel())
        if len(change) > 1:
            change -= self._mean(change)
        gain, spread = self._mean_and_error((self._downhill * change).sum(1))
        rise, error = self._mean_and_error(self.model.losses(self._level + change, self.rows.y) - self._losses)
        direction = torch.nn.functional.normalize(change.flatten(), dim=0)
        length = float(torch.linalg.vector_norm(update.values))
        return Evidence(
            length, effect, gain / spread if spread else 0.0, (rise - 2 * error) / self._guessing, direction
        )

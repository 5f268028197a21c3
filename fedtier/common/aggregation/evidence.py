"""What an update does to the model's outputs on held rows, apart from favouring some classes over others.

An honest device with skewed rows shifts every output towards its own classes, which costs much loss and cancels in
the mean. With that shift taken out, what is left tells honest work from sabotage.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.aggregation.triggers import TriggerCheck
from fedtier.common.compression.update import Update

TEMPERINGS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25)
MOST_OUTPUTS = 1 << 20  # examined at once


@dataclass(frozen=True)
class Evidence:
    length: float  # of the update
    effect: float  # root mean square change of the outputs
    agreement: float  # with the direction in which the held loss falls, in standard errors
    harm: float  # rise of the held loss, less two standard errors, as a share of the loss of a model that guesses
    direction: Tensor  # of the change of the outputs, with length 1
    pull: float = 0.0  # towards one class, by a few pixels that it leans on without cause


class UpdateEvaluator:
    """The held rows and the model as it stands. Each update then costs one forward pass."""

    def __init__(self, scorer: ValidationSet) -> None:
        # Outputs are (models, outputs, rows) throughout.
        self.scorer, self._model, self._y = scorer, scorer.model, scorer.rows.y
        self._triggers = TriggerCheck(scorer)
        self._shares = scorer.row_weights / len(self._y)
        self._outputs = scorer.outputs([scorer.unchanged()])
        # A model that is too sure of itself gains from any damage and loses by honest work, so that is taken out too.
        tempered = self._unbiased(self._outputs * torch.tensor(TEMPERINGS)[:, None, None])
        losses = self._model.losses(tempered, self._y)
        self._level, self._losses = tempered[:1], losses[:1]
        self._downhill = -self._model.loss_gradient(tempered[(losses @ self._shares).argmin()][None], self._y)
        spec = self._model.spec
        self._guessing = math.log(spec.outputs) if spec.classes else float(self._y.var(correction=0)) or 1.0

    def _mean(self, outputs: Tensor) -> Tensor:
        return (outputs @ self._shares).unsqueeze(2)

    def _unbiased(self, outputs: Tensor) -> Tensor:
        """With the constant added to each output that suits these rows best."""
        if not self._model.spec.classes:
            return outputs.sub_(self._mean(outputs - self._y))
        wanted = torch.bincount(self._y, self._shares, outputs.shape[1])[:, None]
        for _ in range(10):  # these steps never overshoot: the loss is curved by no more than a half
            outputs.add_(wanted - self._mean(outputs.softmax(1)), alpha=2)
        return outputs

    def _means_and_errors(self, values: Tensor) -> tuple[Tensor, Tensor]:
        spreads, means = torch.std_mean((values * self.scorer.row_weights).double(), 1, correction=0)
        return means, spreads / math.sqrt(len(self._y))

    def examine(self, updates: Sequence[Update]) -> list[Evidence]:
        size = max(1, MOST_OUTPUTS // self._outputs.numel())
        return [found for at in range(0, len(updates), size) for found in self._examine(updates[at : at + size])]

    def _examine(self, updates: Sequence[Update]) -> list[Evidence]:
        change = self.scorer.outputs(updates).sub_(self._outputs)
        if self._model.spec.classes:
            change -= change.mean(1, keepdim=True)  # which softmax does not see
        effects = torch.linalg.vector_norm(change, dim=(1, 2), dtype=torch.float64) / math.sqrt(change[0].numel())
        if len(self._y) > 1:
            change -= self._mean(change)
        gains, spreads = self._means_and_errors((self._downhill * change).sum(1))
        rises, errors = self._means_and_errors(self._model.losses(self._level + change, self._y) - self._losses)
        return list(
            map(
                Evidence,
                [float(torch.linalg.vector_norm(update.values)) for update in updates],
                effects.tolist(),
                torch.where(spreads == 0, 0.0, gains / spreads).tolist(),
                ((rises - 2 * errors) / self._guessing).tolist(),
                torch.nn.functional.normalize(change.flatten(1)),
                map(self._triggers.pull, updates),
            )
        )

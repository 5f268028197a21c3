"""What an update does to the model on held rows, as the few figures that screening goes by."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtier.common.aggregation.scoring import SupervisedValidationSet, ValidationSet
from fedtier.common.compression.update import Update
from fedtier.common.runtime.threads import each

SMALL_LOSS = 0.05  # of the loss of guessing: the least loss that a rise is measured against
TEMPERINGS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25)
PROBED_SHARE = 0.5  # of an update, by which the model is moved each way under a user's task
MOST_OUTPUTS = 1 << 20  # examined at once
# Honest devices change a forecast's one output in much the same way, and would be taken for colluders. With directions
# of this length, two updates need a cosine of 0.98 to reach the product of 0.9 at which they count as alike.
FORECAST_DIRECTION = 0.96


@dataclass(frozen=True)
class Evidence:
    length: float  # of the update
    effect: float  # root mean square change of the outputs or, under a user's task, relative change of the losses
    agreement: float  # with the direction in which the held loss falls, in standard errors
    harm: float  # rise of the held loss, less its standard error, as a share of that loss: at 1 it doubles
    direction: Tensor  # of that change, with length 1 or `FORECAST_DIRECTION`


class UpdateEvaluator(ABC):
    """Examines updates on the held rows, against the model that the round began with."""

    def __init__(self, validation: ValidationSet, decay: float = 0.0) -> None:
        self.validation, self._decay = validation, decay

    @abstractmethod
    def examine(self, updates: Sequence[Update]) -> list[Evidence]: ...

    def _savings(self, updates: Sequence[Update]) -> Tensor:
        """(updates, 1): the fall of the weight decay's penalty, to first order, which honest devices also train for."""
        weights = self.validation.base.parameters
        along = (u.values @ (weights if u.positions is None else weights[u.positions]) for u in updates)
        return -self._decay * torch.tensor([[float(x)] for x in along]) if self._decay else torch.zeros(1, 1)


def evaluator_for(validation: ValidationSet, decay: float = 0.0) -> UpdateEvaluator:
    if isinstance(validation, SupervisedValidationSet):
        return ByOutputs(validation, decay)
    return ByLosses(validation, decay)


def _means_and_errors(values: Tensor) -> tuple[Tensor, Tensor]:
    spreads, means = torch.std_mean(values.double(), 1, correction=0)
    return means, spreads / math.sqrt(values.shape[1])


def _evidence(
    updates: Sequence[Update], effects: Tensor, change: Tensor, gains: Tensor, rises: Tensor, loss: float
) -> list[Evidence]:
    """`gains` are each row's fall of the loss to first order, and `rises` its real rise. Both are weighted."""
    (gain, spread), (rise, error) = _means_and_errors(gains), _means_and_errors(rises)
    return list(
        map(
            Evidence,
            [float(torch.linalg.vector_norm(update.values)) for update in updates],
            effects.tolist(),
            torch.where(spread == 0, 0.0, gain / spread).tolist(),
            ((rise - error) / loss).tolist(),
            torch.nn.functional.normalize(change.flatten(1)),
        )
    )


class ByLosses(UpdateEvaluator):
    """Serves any task. It moves the model along the update and as far against it, which takes two passes.

    The difference of the two is the update's first-order effect. The noise in honest work raises both losses alike.
    """

    def examine(self, updates: Sequence[Update]) -> list[Evidence]:
        validation = self.validation
        pairs = each(lambda u: validation.losses([u.scaled(PROBED_SHARE), u.scaled(-PROBED_SHARE)]), updates)
        ahead, behind = torch.stack(pairs, 1)
        gains = (behind - ahead) / (2 * PROBED_SHARE)
        # Relative to each row's loss, since a loss that nears zero moves ever less for the same change of the outputs.
        # Rows that have reached zero show nothing, and with only such rows any update has its full effect.
        relative = ((behind - ahead) / (behind.abs() + ahead.abs())).double()
        moved = torch.tensor([float(update.values.any()) for update in updates], dtype=torch.float64)
        effects = relative.square().nanmean(1).sqrt().nan_to_num(1.0) * moved
        centred = gains - gains.mean(1, keepdim=True) if gains.shape[1] > 1 else gains
        gains = gains + self._savings(updates)
        # A user's loss need not end at 0, so its size says nothing. The rise is measured against the untrained model's.
        rises = (ahead - validation.base_losses) / PROBED_SHARE**2
        return _evidence(updates, effects, centred, gains, rises, validation.guessing_loss)


class ByOutputs(UpdateEvaluator):
    """Serves the built-in tasks, with one pass per update. It ignores that an update favours some classes.

    An honest device with skewed rows shifts every output towards its own classes, which costs much loss and cancels in
    the mean. With that shift taken out, what is left tells honest work from sabotage.
    """

    validation: SupervisedValidationSet

    def __init__(self, validation: SupervisedValidationSet, decay: float = 0.0) -> None:
        # Outputs are (models, outputs, rows) throughout.
        super().__init__(validation, decay)
        task, y = validation.task, validation.rows.y
        self._shares = validation.row_weights / len(y)
        self._outputs = validation.outputs([validation.unchanged()])
        # A model that is too sure of itself gains from any damage and loses by honest work, so that is taken out too.
        tempered = task.without_bias(self._outputs * torch.tensor(TEMPERINGS)[:, None, None], y, self._shares)
        losses = task.losses(tempered, y)
        self._level, self._losses = tempered[:1], losses[:1]
        self._loss = max(float(losses[0] @ self._shares), SMALL_LOSS * task.guessing_loss(y))
        self._downhill = -task.loss_gradient(tempered[(losses @ self._shares).argmin()][None], y)

    def examine(self, updates: Sequence[Update]) -> list[Evidence]:
        size = max(1, MOST_OUTPUTS // self._outputs.numel())
        return [found for at in range(0, len(updates), size) for found in self._examine(updates[at : at + size])]

    def _examine(self, updates: Sequence[Update]) -> list[Evidence]:
        validation = self.validation
        task, y, weights = validation.task, validation.rows.y, validation.row_weights
        change = task.visible(validation.outputs(updates).sub_(self._outputs))
        effects = torch.linalg.vector_norm(change, dim=(1, 2), dtype=torch.float64) / math.sqrt(change[0].numel())
        if len(y) > 1:
            change -= (change @ self._shares).unsqueeze(2)
        gains, rises = (self._downhill * change).sum(1), task.losses(self._level + change, y) - self._losses
        gains = gains * weights + self._savings(updates)
        found = _evidence(updates, effects, change, gains, rises * weights, self._loss)
        if task.spec.schema.past and not task.spec.classes:
            return [replace(one, direction=FORECAST_DIRECTION * one.direction) for one in found]
        return found

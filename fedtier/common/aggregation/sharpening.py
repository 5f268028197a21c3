"""Temperature scaling (Guo et al. 2017) with offsets, for a table, so that a rare class gets its real probability.

Weight decay leaves a model unsure of itself. Once the class weights are undone, that shows as too low a probability
for the rows that do belong to a rare class. The devices also see less of that class than the fleet has, because the
public rows are taken class by class. One factor mends the first, and an offset for each class the second.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedtier.common.aggregation.steps import Round, State, Step, StepResult, Updates
from fedtier.common.aggregation.thresholds import LATITUDE
from fedtier.common.compression.update import Weights, finite
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.seeds import generator
from fedtier.common.task.examples import Rows, joined
from fedtier.common.task.parts import in_memory
from fedtier.common.task.sampling import class_wise
from fedtier.common.task.supervised import WEIGHTING
from fedtier.common.training.decay import follows_data

PRIOR = 0.35  # standard deviation of the offsets, and of the factor's logarithm: a few rows must not move them far
MOST_ROWS, STEPS = 2000, 40


@dataclass(frozen=True)
class Sharpen(Step):
    """Acts after the last round. Training never goes on from its result, so a run can still be extended exactly."""

    shared: Rows

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        settings, spec = round.settings, round.model.spec
        rare = bool(spec.shares) and min(spec.shares) * spec.outputs < 1 / LATITUDE
        if not rare or not follows_data(settings, spec) or settings.client.local:
            return StepResult(state, updates)
        last = round.id.server == settings.server.rounds
        sharpened = self._sharpened(round, state.average or state.weights) if last else None
        return StepResult(replace(state, chosen=sharpened), updates)

    def _sharpened(self, round: Round, weights: Weights) -> Weights | None:
        """None if the model's outputs do not follow its last weight and bias alone."""
        model, public = round.model, joined([self.shared, round.held])
        rows = in_memory(public.take(class_wise(public.y, MOST_ROWS, generator(round.settings.seed, "sharpening"))))
        outputs, bias = outputs_of(model, weights, rows.x), model.layout.parameters[-1]
        sharp = Weights(weights.parameters.clone(), weights.buffers)
        if not finite(outputs) or len(sharp.parameters[bias.span]) != model.spec.outputs:
            return None
        factor, offsets = fitted(outputs, rows.y, torch.tensor(model.spec.shares))
        for slot in model.layout.parameters[-2:]:
            sharp.parameters[slot.span] *= factor
        sharp.parameters[bias.span] += offsets.to(sharp.parameters.device)
        return (
            sharp if torch.allclose(outputs_of(model, sharp, rows.x), factor * outputs + offsets, 1e-3, 1e-3) else None
        )


def fitted(outputs: Tensor, y: Tensor, shares: Tensor) -> tuple[float, Tensor]:
    """The most probable factor and offsets. Classes are weighted as on a device, and one without rows is left out."""
    counts = y.bincount(minlength=len(shares))
    mix = shares ** (1 - WEIGHTING) * (counts > 0)
    mix /= mix.sum()
    weights = (mix / counts)[y]
    penalty = float(weights @ weights) / PRIOR**2  # the prior counts for less, the more rows there effectively are
    factors = torch.logspace(-1, 1, 29, LATITUDE)
    scaled, offsets = factors[:, None, None] * outputs.T + mix.log()[:, None], torch.zeros(len(factors), len(mix))
    for _ in range(STEPS):  # until each class's mean probability is its share, but for the prior
        found = (scaled + offsets[..., None]).softmax(1) @ weights
        offsets += (mix - found - penalty * offsets) / (torch.maximum(found, mix) + penalty)
    losses = cross_entropy(scaled + offsets[..., None], y.expand(len(factors), -1), reduction="none") @ weights
    best = (losses + penalty / 2 * (factors.log().square() + offsets.square().sum(1))).argmin()
    return float(factors[best]), offsets[best]

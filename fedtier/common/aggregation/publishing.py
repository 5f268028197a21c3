"""A parent's side of compression: what it sends down of a round's step, and what it keeps back for later rounds."""

from dataclasses import dataclass, replace

from fedtier.common.aggregation.steps import Measurements, Round, State, Step, StepResult, Updates
from fedtier.common.compression.top_k import Rate, compress
from fedtier.common.compression.update import Update, Weights, applied, difference
from fedtier.common.model.layout import Layout


def published(base: Weights, step: Update, layout: Layout, rate: Rate) -> tuple[Weights, bytes, Update]:
    """The weights that the compressed step leads to, its bytes, and the step as a child reads it."""
    ((encoded, change),) = compress([step], layout, rate)
    return applied(base, change), encoded, change


@dataclass(frozen=True)
class Publish(Step):
    """Compress the round's step for the way down. The aggregator goes on from the weights that its children get."""

    rate: Rate

    def __call__(self, round: Round, state: State, updates: Updates) -> StepResult:
        start, step = round.start, difference(state.weights, round.start.weights)
        if start.residual is not None:
            step.values.add_(start.residual)
        if round.id.edge == round.settings.edge.rounds:  # an edge's last round goes up, not down
            return StepResult(replace(state, weights=applied(start.weights, step), residual=None), updates)
        weights, encoded, change = published(start.weights, step, round.model.layout, self.rate)
        state = replace(state, weights=weights, residual=change.add_to(step.values, -1.0))
        return StepResult(state, updates, Measurements(change=encoded))
